"""The page that `explain` writes: a model's real forward pass, to be looked through in a browser.

Python records the numbers (`images.py`, or a feature's own file) and packs them (`page.py`).
The scripts only show them.
"""
