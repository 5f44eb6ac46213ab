"""A model that is built around another, as a head for every pixel is built around a ViT.

Such a module sets `wraps_backbone = True`, and has the inner model as its field `backbone`. The
inner model's weights are then under `params/backbone/`.
"""

from typing import Any


def wraps_backbone(module: Any) -> bool:
    return getattr(module, "wraps_backbone", False)


def backbone_of(module: Any) -> Any:
    """Returns the inner model, or the module itself if it has none."""
    return module.backbone if wraps_backbone(module) else module
