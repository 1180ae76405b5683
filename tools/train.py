"""The same as `swin-mm train`."""

import sys

from swin_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
