"""The config keys that say how to read and split a data set of one's own."""

from vit_jax.config.keys import Key, at_least, between, one_of

KEYS = {
    "data.path_column": Key(""),  # A table's column of image paths. Empty: found by its header.
    # A table's column of labels, or several of 0 and 1, as `cat,dog`. Empty: found by its header.
    "data.label_column": Key(""),
    "data.split_column": Key(""),  # A table's column of splits, or `none`. Empty: found by header.
    "data.tag_separator": Key(""),  # The text between a cell's tags, such as `|` or `space`.
    "data.minus_one": one_of("", "no", "yes"),  # Whether -1 in a tag's column means no or yes.
    "data.check_labels": Key(True),  # Refuse labels that look like typos, measurements or masks.
    # Which images stay on one side of a split: `auto`, `none`, `folder`, or a column's name.
    "data.group": Key("auto"),
    # Whether an id means the same subject as in other splits, or in an earlier model's data.
    "data.same_subjects": one_of("", "no", "yes"),
    "data.hold_out": Key(True),  # Hold images out for a score. False trains on every image.
    # Keep this many labels, balanced by class. A larger number keeps a smaller one's. 0: all.
    "data.labelled": at_least(0, 0),
    "data.unlabelled": Key(""),  # A source whose training images are added, without labels.
    # The number of channels, where the files leave it open. 3 is RGB. 0: as the files say.
    "data.channels": between(0, 4096, 0),
    # How many bits of a 16-bit file hold the image. 0: as declared, or as the training set has it.
    "data.bit_depth": Key(0, lambda bits: bits == 0 or 8 <= bits <= 16, "0, or from 8 to 16"),
    "data.first_page": Key(False),  # Read only a TIFF's first page, and not all as channels.
    # Whether every training image is read before the first step. `auto`: up to 100,000 of them.
    "data.scan": one_of("auto", "always", "never"),
    "data.shuffle_buffer": at_least(0, 0),  # Rows of parquet shuffled together. 0: automatic.
}
