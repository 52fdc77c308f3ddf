"""For `--user-dir`: puts a rank's whole process on the second stand-in for a GPU."""

import sys
from pathlib import Path

sys.path += [str(folder) for folder in Path(__file__).parents[1:3]]

from support.rehearsal import with_autocast

with_autocast().start()
