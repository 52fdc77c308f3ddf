"""Runs a command as `python -m lmkit COMMAND ...`, which does the same as `lmkit-COMMAND ...`."""

import sys

from lmkit.cli import run_process

if __name__ == "__main__":
    sys.exit(run_process(sys.argv[1:]))
