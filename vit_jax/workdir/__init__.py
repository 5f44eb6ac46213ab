"""What is stored on disk. `docs/reference/format.md` describes it."""
