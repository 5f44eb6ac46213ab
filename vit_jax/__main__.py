"""`python -m vit_jax` is the same program as `python main.py`."""

from vit_jax.cli import main

raise SystemExit(main())
