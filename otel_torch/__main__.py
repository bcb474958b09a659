"""`python -m otel_torch` is the `otel-torch` command."""

import sys

from otel_torch.cli import main

if __name__ == "__main__":
    sys.exit(main())
