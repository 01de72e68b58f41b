"""Hydra config groups. `gpt2block/cli/schema.py` holds their types."""
