"""The same as `swin-mm test`."""

import sys

from swin_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
