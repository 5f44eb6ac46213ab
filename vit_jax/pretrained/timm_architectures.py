"""The table of timm's architectures that we compute exactly.

timm's config names an architecture, and leaves its details to timm's code. The weights' shapes show
most of those: the patches, the depth, the MLP, the registers and the layer scale. This table has
the rest, in the words of timm's `model_args`. An architecture that is not listed is refused, since
it may have the same tensors and compute something else.
"""

import re
from typing import Any

from vit_jax.pretrained.checkpoint import unsupported

Arguments = dict[str, Any]

# The width and the number of heads that each size's name stands for.
SIZES = {
    "tiny": (192, 3),
    "xsmall": (256, 4),
    "wee": (256, 4),
    "little": (320, 5),
    "small": (384, 6),
    "medium": (512, 8),
    "mediumd": (512, 8),
    "betwixt": (640, 10),
    "base": (768, 12),
    "so150m2": (832, 13),
    "so150m": (896, 14),
    "large": (1024, 16),
    "so400m": (1152, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "giantopt": (1536, 16),
    "gigantic": (1664, 16),
}

_PLAIN: Arguments = {
    "global_pool": "token",
    "act_layer": "gelu",
    "qkv_bias": True,
    "pre_norm": False,
    "final_norm": True,
    "norm_eps": 1e-6,  # timm has this within its `norm_layer`.
}
_CLIP = {"pre_norm": True, "norm_eps": 1e-5}
_MEAN = {"global_pool": "avg"}
_ATTENTION_POOL = {"global_pool": "map"}

# Each family's names, and how it differs from the plain ViT. SIZE is a key of `SIZES`, and N is any
# number.
FAMILIES: dict[str, Arguments] = {
    "vit_SIZE_patchN_(plus_)?N(_miil)?": {},
    "vit_SIZE_patchN_36x1_N": {},
    "deit3?_SIZE_(distilled_)?patchN_N": {},
    "flexivit_SIZE": {},
    "vit_SIZE_patchN_(regN_)?(dinov2|tipsv2)": {},
    "vit_SIZE_patchN_(plus_)?clip_N": _CLIP,
    "vit_SIZE_patchN_clip_quickgelu_N": _CLIP | {"act_layer": "quick_gelu"},
    "vit_SIZE_patchN_(siglip|regN_map)_N": _ATTENTION_POOL,
    "vit_SIZE_patchN_(siglip_|regN_)?gap_N": _MEAN,
    "eva_large_patch14_N": {"embed_dim": 1024, "num_heads": 16} | _MEAN,
    "vit_SIZE_patchN_radio_v[34]": {"final_norm": False},
    "vit_intern300m_patch14_448": {"embed_dim": 1024, "num_heads": 16, "final_norm": False},
    "test_vit": {"embed_dim": 64, "num_heads": 2},
    "test_vit2": {"embed_dim": 64, "num_heads": 2} | _MEAN,
}

# The architectures that depart from their family or their size.
EXCEPTIONS: dict[str, Arguments] = {
    ".*_plus_.*": {"embed_dim": 896, "num_heads": 14},
    "vit_giant_.*_(dinov2|tipsv2|radio_v3)": {"embed_dim": 1536, "num_heads": 24},
    "vit_base_patch16_gap_224": {"num_heads": 16},
    ".*_miil|vit_(medium|betwixt)_patch16_gap_N|vit_so150m2_.*": {"qkv_bias": False},
    # timm gives the tanh form of GELU only to the architectures that SigLIP 2 added.
    "vit_(base_patch32|so400m_patch16|giantopt_patch16)_siglip_.*": {"act_layer": "gelu_tanh"},
    "vit_large_patch16_siglip_(gap_)?512": {"act_layer": "gelu_tanh"},
}


def arguments_of(architecture: str, origin: str) -> Arguments:
    """Returns the arguments that timm's code gives an architecture. Refuses an unlisted one."""
    for pattern, family in FAMILIES.items():
        if found := _match(pattern, architecture):
            arguments = dict(_PLAIN)
            if size := found.groupdict().get("size"):
                arguments["embed_dim"], arguments["num_heads"] = SIZES[size]
            arguments |= family
            break
    else:
        raise unsupported(origin, f"its architecture is {architecture!r}")
    for pattern, exception in EXCEPTIONS.items():
        if _match(pattern, architecture):
            arguments |= exception
    return arguments


def _match(pattern: str, architecture: str) -> re.Match[str] | None:
    pattern = pattern.replace("N", r"\d+")
    pattern = pattern.replace("SIZE", f"(?P<size>{'|'.join(SIZES)})")
    return re.fullmatch(pattern, architecture)
