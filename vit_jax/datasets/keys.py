"""The config keys that say how to read and split a data set of one's own."""

from vit_jax.config.keys import Key, at_least, between, one_of

KEYS = {
    # How to read a table. Where one is empty, a well-known header is used. "none": there is none.
    "data.path_column": Key(""),
    "data.label_column": Key(""),  # Or several columns of 0 and 1, as cat,dog.
    "data.split_column": Key(""),
    "data.tag_separator": Key(""),  # Between the tags in a cell, such as | or space.
    "data.minus_one": one_of("", "no", "yes"),  # What -1 means in a tag's column.
    "data.check_labels": Key(True),  # Refuse labels that look like slips, numbers or masks.
    # Which images stay on one side of a split: auto, none, folder, or those that share a column.
    "data.group": Key("auto"),
    # Whether an id means the same subject as in other splits, or in an earlier model's data.
    "data.same_subjects": one_of("", "no", "yes"),
    "data.hold_out": Key(True),  # False trains on every image, of every split, and gives no score.
    "data.labelled": at_least(0, 0),  # Keep this many labels, balanced by class. 0: all.
    "data.unlabelled": Key(""),  # A SOURCE of further images, for a task that needs no labels.
    "data.channels": between(0, 4096, 0),  # Where the files leave their number open. 3 is RGB.
    # How many bits of a 16-bit file hold the image. 0: as declared, or as the training set has it.
    "data.bit_depth": Key(0, lambda bits: bits == 0 or 8 <= bits <= 16, "0, or from 8 to 16"),
    "data.first_page": Key(False),  # Take a TIFF's first page for the image, and ignore its others.
    # Whether every training image is read before the first step. auto: up to 100,000 of them.
    "data.scan": one_of("auto", "always", "never"),
    "data.shuffle_buffer": at_least(0, 0),  # Rows of parquet files that are mixed. 0: choose.
}
