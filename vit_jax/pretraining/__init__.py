"""Learning from images that have no labels."""
