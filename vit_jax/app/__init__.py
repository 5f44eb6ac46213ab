"""The pages of `label` and `serve`. They use only the names that `docs/python.md` lists."""
