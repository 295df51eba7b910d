"""`python -m mpk`."""

import sys

from mpk.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
