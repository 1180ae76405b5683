import sys

from swin_mm.cli import main

if __name__ == "__main__":
    sys.exit(main())
