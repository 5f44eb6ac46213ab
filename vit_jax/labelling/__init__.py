"""Labelling a folder: the file of labels, what to label next, the audit, and their session."""
