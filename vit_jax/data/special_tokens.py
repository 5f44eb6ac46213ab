"""The first four tokens of every vocabulary of text."""

PAD = 0  # Padding fills a short sentence up to the length of its batch.
UNKNOWN = 1
SOS = 2  # The start of a sentence.
EOS = 3  # The end of a sentence.
