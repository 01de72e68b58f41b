"""Finds and reads GPT-2 checkpoints, in the forms that people save them."""
