"""`python -m tabloop_jax` is the `tabloop` command."""

import sys

from tabloop_jax.cli import main

sys.exit(main())
