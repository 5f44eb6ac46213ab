"""Labelling a folder: the file of labels, what to label next, and the session that joins them."""
