"""Runs under PEER_PYTHON: `timm_models.py FOLDER [HUB_NAME ...]`.

Without names, it saves a small random model of each architecture in timm's vision_transformer.py
and deit.py, and of some other forms. Beside each goes `expected.npz`, with an input and timm's
output. `timm.json` lists timm's architectures and pretrained tags.

With names, it records the outputs of those pretrained models for the images in FOLDER.
"""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from timm.layers import SwiGLUPacked
from timm.models._hub import save_for_hf

root = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)
IMAGES = torch.randn(2, 3, 16, 16)
SMALL = {"img_size": 16, "patch_size": 4, "depth": 1}
PACKED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 1e-5}
PACKED |= {"mlp_ratio": 342 / 64, "num_classes": 0, "dynamic_img_size": True}
# Each form is an architecture with further arguments.
FORMS = {
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5, "dynamic_img_size": True}),
    "uni2": ("vit_giant_patch14_224", PACKED | {"reg_tokens": 8, "no_embed_class": True}),
    "virchow": ("vit_huge_patch14_224", PACKED | {"global_pool": ""}),
    "virchow2": ("vit_huge_patch14_224", PACKED | {"global_pool": "", "reg_tokens": 4}),
    "mae_finetuned": ("vit_base_patch16_224", {"global_pool": "avg", "depth": 2}),
    "mean_with_registers": ("vit_small_patch14_reg4_dinov2", {"global_pool": "avg"}),
    "clip_mean": ("vit_base_patch16_clip_224", {"global_pool": "avg"}),
    "clip_projection": ("vit_base_patch16_clip_quickgelu_224", {"num_classes": 512}),
    "relu": ("vit_tiny_patch16_224", {"act_layer": "relu"}),
    # These have positions for another size, which timm resizes to fit the images.
    "larger": ("vit_tiny_patch16_224", {"img_size": 28, "dynamic_img_size": True}),
    "oblong": ("vit_wee_patch16_reg1_gap_256", {"img_size": (8, 24), "dynamic_img_size": True}),
}


def save_small(folder, architecture, arguments):
    """Saves a narrow model with the architecture's own heads, and returns its real width."""
    with torch.device("meta"):
        real = timm.create_model(architecture, depth=1, weight_init="skip")
    heads = next(x.num_heads for x in real.modules() if hasattr(x, "num_heads"))
    arguments = SMALL | {"embed_dim": 4 * heads, "num_classes": 5} | arguments
    model = timm.create_model(architecture, **arguments).eval()
    for name, parameter in model.named_parameters():
        # The small inputs of the first norm make its epsilon matter.
        is_input = name.startswith(("patch_embed.proj", "pos_embed")) or name.endswith("_token")
        parameter.normal_(std=0.002 if is_input else 0.4)
    if folder.name == "clip_projection":
        model.head.bias.zero_()

    # Classes cannot be saved in a config, so the pathology models' cards pass them in code.
    model._model_args = {}
    saved = {name: x for name, x in arguments.items() if not callable(x)}
    save_for_hf(model, folder, model_args=saved, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = list(IMAGES.shape[1:])
    # Only recent versions of timm save the pooling, so it must follow from the architecture.
    config["model_args"] = saved
    config.pop("global_pool", None)
    (folder / "config.json").write_text(json.dumps(config))

    output = model(IMAGES)
    if output.ndim == 3:  # Virchow's card joins the class token and the mean of the patches.
        output = torch.cat([output[:, 0], output[:, model.num_prefix_tokens :].mean(1)], dim=-1)
    np.savez(folder / "expected.npz", images=IMAGES.permute(0, 2, 3, 1), output=output)
    return real.embed_dim


def save_random_models():
    architectures = timm.list_models(module=["vision_transformer", "deit"])
    widths = {name: save_small(root / name, name, {}) for name in architectures}
    for name, (architecture, arguments) in FORMS.items():
        save_small(root / name, architecture, arguments)
    tags = timm.list_models(module="vision_transformer", pretrained=True, include_tags=True)
    about = {
        "version": timm.__version__,
        "widths": widths,
        "forms": list(FORMS),
        "others": sorted(set(timm.list_models()) - set(architectures)),
        "tags": {tag: timm.get_pretrained_cfg(tag).to_dict() for tag in tags},
    }
    (root / "timm.json").write_text(json.dumps(about))


def record_pretrained(name):
    # CLIP's repository has only OpenCLIP's safetensors, which timm converts by its own rules.
    file = "open_clip_model.safetensors" if "_clip_" in name else "model.safetensors"
    overlay = {"hf_hub_filename": file}
    model = timm.create_model(f"hf-hub:timm/{name}", True, pretrained_cfg_overlay=overlay).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(file)) for file in sorted(root.glob("*.png"))])
    np.save(root / f"{name}.npy", model(images))


if sys.argv[2:]:
    for name in sys.argv[2:]:
        record_pretrained(name)
else:
    save_random_models()
