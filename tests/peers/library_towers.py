"""Runs under PEER_PYTHON: saves small random CLIP, SigLIP, DINO and MAE models, into FOLDER.

Beside each goes `expected.npz`, with the library's features for FOLDER/image.png and, where it
reads text, its probabilities for three labels.
"""

import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image

root = Path(sys.argv[1])
torch.manual_seed(0)
torch.set_grad_enabled(False)
pixels = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
Image.fromarray(pixels).save(root / "image.png")

words = ["<pad>", "<start>", "?", "a", "red", "cat", "dog", "<end>"]
tokenizer = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "?")
)
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
    "<start> $A <end>", special_tokens=[("<start>", 1), ("<end>", 7)]
)
tokenizer.enable_padding(length=8)
tokens = torch.tensor([x.ids for x in tokenizer.encode_batch(["a cat", "a red dog", "a dog"])])

blocks = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
wide = blocks | {"intermediate_size": 40}
vision = {"image_size": 32, "patch_size": 8}
text = wide | {"vocab_size": 8, "max_position_embeddings": 8, "bos_token_id": 1, "eos_token_id": 7}
towers = {"vision_config": wide | vision, "text_config": text | {"pad_token_id": 0}}
dinov3 = wide | vision | {"num_register_tokens": 2}
for name, model in {
    "clip": hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=10)),
    "siglip": hf.SiglipModel(hf.SiglipConfig(**towers)),
    "siglip_rim": hf.SiglipModel(  # Its patches leave 6 pixels over.
        hf.SiglipConfig(**towers | {"vision_config": wide | vision | {"image_size": 38}})
    ),
    "registers": hf.Dinov2WithRegistersModel(
        hf.Dinov2WithRegistersConfig(**blocks, image_size=56, patch_size=8)
    ),
    "dinov3": hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**dinov3)),
    "dinov3_gated": hf.DINOv3ViTModel(
        hf.DINOv3ViTConfig(**dinov3, use_gated_mlp=True, hidden_act="silu")
    ),
    "mae": hf.ViTMAEForPreTraining(
        hf.ViTMAEConfig(**wide, **vision, mask_ratio=0.0, decoder_num_hidden_layers=1)
    ),
}.items():
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=0.3)
    model.eval().save_pretrained(root / name)
    columns = 48 if "dino" in name else 32  # DINOv3 has no table of positions, so any size fits.
    processor = hf.ViTImageProcessorPil(size={"height": 32, "width": columns})
    if name == "siglip_rim":
        processor = hf.SiglipImageProcessorPil(size={"height": 38, "width": 38})
    processor.save_pretrained(root / name)
    images = processor(Image.fromarray(pixels), return_tensors="pt").pixel_values
    if hasattr(model, "text_model"):
        tokenizer.save(str(root / name / "tokenizer.json"))
        found = model(input_ids=tokens, pixel_values=images)
        logits = found.logits_per_image[0]
        chances = logits.softmax(-1) if name == "clip" else logits.sigmoid()
        expected = {"features": found.image_embeds[0], "probabilities": chances}
    else:
        expected = {"features": getattr(model, "vit", model)(images).last_hidden_state[0, 0]}
    np.savez(root / name / "expected.npz", **expected)
