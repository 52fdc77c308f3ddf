"""`python -m lmkit COMMAND ...`"""

import sys

from lmkit.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
