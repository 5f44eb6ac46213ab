"""Train and use Vision Transformers. `python main.py --help` lists the commands."""

from vit_jax.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
