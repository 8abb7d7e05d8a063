"""`python -m cloudckpt`."""

import sys

from cloudckpt.cli import main

if __name__ == "__main__":
    sys.exit(main())
