"""`python -m ddpffi`, the same as the `ddpffi` command."""

import sys

from ddpffi._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
