"""The config keys of a run that builds on another model."""

from vit_jax.config.keys import (
    MAX_WIDTH,
    PRECISIONS,
    Key,
    at_least,
    between,
    image_size,
    one_of,
    positive,
)

KEYS = {
    # A MODEL to start from. It sets the normalisation, and each `model` key that is at its default.
    "init_from": Key(""),
    # A recipe's `data.image_size` and `data.resize` for an imported checkpoint, where those two are
    # not set. A model that was trained here goes on reading images as it did then.
    "transfer.image_size": image_size(),
    "transfer.resize": one_of("auto", "crop", "pad", "squash"),
    "transfer.method": one_of("finetune", "linear_probe"),
    # What a probe's head reads (`features.py`). auto: whichever has the least held-out loss.
    "transfer.features": one_of("last", "auto", "last_third", "first_half", "all", "grid"),
    "transfer.precision": one_of(*PRECISIONS, "auto"),  # Of those features. auto: the faster float.
    "transfer.from_probe": Key(True),  # Fine-tuning fits a probe too, and must beat it on `val`.
    "transfer.probe_size": image_size(),  # The probe's image size, if it has its own.
    # Train only the blocks whose features that probe finds most useful, and drop any later ones.
    # `transfer.freeze_blocks` goes before this.
    "transfer.choose_blocks": Key(False),
    "transfer.new_head": Key(False),  # Replace the head even if it has the data's classes.
    "transfer.layer_decay": between(0, 1, 1.0),  # Each block's learning rate over the next one's.
    "transfer.freeze_blocks": at_least(0, 0),  # The first N, and all that comes before them.
    "transfer.freeze": Key(""),  # Patterns of parameter names (`config/patterns.py`).
    "transfer.drop": Key(""),  # Patterns of the pretrained weights that a changed model may lack.
    "transfer.lora_rank": between(0, MAX_WIDTH, 0),  # Above 0, only low-rank updates are trained.
    "teacher": Key(""),  # A MODEL to distil from.
    "distill.kind": one_of("hard", "soft"),
    "distill.weight": between(0, 1, 0.5),  # The weight of its answers in the loss.
    "distill.temperature": positive(3.0),  # For the soft kind.
    "model.distill_token": Key(False),
}
