"""What is stored on disk. `docs/format.md` describes it."""
