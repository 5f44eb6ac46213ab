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
    # A pretrained MODEL to start from. Its architecture and preprocessing become the defaults.
    "init_from": Key(""),
    # The image size for an imported checkpoint, unless `data.image_size` is set.
    "transfer.image_size": image_size(),
    # The resizing for an imported checkpoint, unless `data.resize` is set.
    "transfer.resize": one_of("auto", "crop", "pad", "squash"),
    # `finetune` trains the backbone. `linear_probe` leaves it unchanged, and fits only a head.
    "transfer.method": one_of("finetune", "linear_probe"),
    # Which blocks a probe's head reads. `auto`: the choice with the least held-out loss.
    "transfer.features": one_of("last", "auto", "last_third", "first_half", "all", "grid"),
    # The precision in which a probe's features are computed. `auto`: the faster float type.
    "transfer.precision": one_of(*PRECISIONS, "auto"),
    # Before fine-tuning, fit a probe, and keep that probe unless fine-tuning beats it on `val`.
    "transfer.from_probe": Key(True),
    "transfer.probe_size": image_size(),  # The probe's image size. Empty: the run's own.
    # Train only the blocks that the probe finds useful, unless `transfer.freeze_blocks` is set.
    "transfer.choose_blocks": Key(False),
    "transfer.new_head": Key(False),  # Replace the head even if it has the data's classes.
    "transfer.layer_decay": between(0, 1, 1.0),  # Each block's learning rate over the next one's.
    "transfer.freeze_blocks": at_least(0, 0),  # Freeze the embedding and the first N blocks.
    "transfer.freeze": Key(""),  # Patterns of the parameters to freeze, such as `block_[0-5]`.
    "transfer.drop": Key(""),  # Patterns of the pretrained weights that a changed model may lack.
    # The rank of LoRA's updates, which train in place of the pretrained weights. 0: no LoRA.
    "transfer.lora_rank": between(0, MAX_WIDTH, 0),
    "teacher": Key(""),  # A MODEL to distil from: its predictions become a second target.
    "distill.kind": one_of("hard", "soft"),  # Learn the teacher's top class, or its probabilities.
    "distill.weight": between(0, 1, 0.5),  # The weight of the teacher's term in the loss.
    "distill.temperature": positive(3.0),  # The softmax temperature of `soft` distillation.
    "model.distill_token": Key(False),  # Give the teacher's term a token and a head, as DeiT does.
}
