"""`task=ladder`: which rungs make a ladder, what was measured of them, and how that is shown. Needs no PyTorch."""
