"""The first four tokens of every vocabulary: padding, <unk>, and a sentence's start and end."""

PAD, UNKNOWN, SOS, EOS = range(4)
