"""One module or folder for each implementation. Each exports an `IMPL`, and has a line in `core/registry.py`."""
