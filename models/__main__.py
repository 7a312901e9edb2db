"""`python -m capsule_models`, which is also what `torchrun -m capsule_models` starts."""

import sys

from capsule_models.cli import main

if __name__ == "__main__":
    sys.exit(main())
