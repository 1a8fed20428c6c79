"""Keeps the documented command `python -m raykorn.cluster.simulator` working."""

import sys

from raykorn.cluster.tools.simulator.command import main

if __name__ == "__main__":
    sys.exit(main())
