"""What a run is asked to do and what it found, as plain data. Nothing here imports PyTorch."""
