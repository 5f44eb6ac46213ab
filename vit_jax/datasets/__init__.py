"""Data sets as users have them: tables and shards, related images, folds, very large splits."""
