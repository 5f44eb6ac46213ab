"""The pages of `label` and `serve`. They use only the names in `docs/reference/python.md`."""
