"""Runs gpt2block from a checkout. Try `python run.py --help`."""

import sys

from gpt2block.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
