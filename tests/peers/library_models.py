"""Runs under PEER_PYTHON: saves small random models with transformers, into FOLDER.

Beside each goes `expected.npz`, with an input and the library's output for it.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

root = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)
images = torch.randn(2, 3, 32, 32)


def randomized(model):
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    return model.eval()


def record(name, output):
    np.savez(root / name / "expected.npz", images=images.permute(0, 2, 3, 1), output=output)


# An epsilon so large that any other fails, and DINOv2's positions for another size.
size = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 8}
size |= {"num_labels": 5, "layer_norm_eps": 0.01}
vit = size | {"image_size": 32, "intermediate_size": 40}
for name, model in {
    "vit": hf.ViTForImageClassification(hf.ViTConfig(**vit)),
    "vit_tanh": hf.ViTForImageClassification(
        hf.ViTConfig(**vit, hidden_act="gelu_new", qkv_bias=False)
    ),
    "deit": hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**vit)),
    "deit_one_head": hf.DeiTForImageClassification(hf.DeiTConfig(**vit)),
    "dinov2": hf.Dinov2ForImageClassification(hf.Dinov2Config(**size, image_size=56)),
    "dinov2_swiglu": hf.Dinov2ForImageClassification(
        hf.Dinov2Config(**size, image_size=32, use_swiglu_ffn=True, mlp_ratio=5)
    ),
    "registers_swiglu": hf.Dinov2WithRegistersForImageClassification(
        hf.Dinov2WithRegistersConfig(**size, image_size=32, use_swiglu_ffn=True)
    ),
}.items():
    randomized(model).save_pretrained(
        root / name, max_shard_size="20KB" if name == "deit" else "1GB"
    )
    (root / name / "preprocessor_config.json").write_text('{"size": 32}')
    record(name, model(images).logits)
