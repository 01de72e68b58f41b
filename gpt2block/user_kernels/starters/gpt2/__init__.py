"""The starters for GPT-2 blocks."""
