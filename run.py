"""The command line, from a checkout. Installed, the same command is `lstm-lm`."""

import sys

from lm.cli import main

if __name__ == "__main__":
    sys.exit(main())
