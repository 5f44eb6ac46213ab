"""Runs under PEER_PYTHON: `torch.nn.Transformer` on the weights and tokens in FOLDER/in.npz."""

import sys
from pathlib import Path

import numpy as np
import torch

folder = Path(sys.argv[1])
ours = {name: torch.tensor(array) for name, array in np.load(folder / "in.npz").items()}
pre_norm, embedding = "encoder_norm/scale" in ours, ours["tokens/embedding"]
model = torch.nn.Transformer(
    8, 2, 2, 2, 32, 0.0, layer_norm_eps=1e-6, batch_first=True, norm_first=pre_norm
)
state = {}


def add(theirs, name):
    weight = ours[f"{name}/scale"] if "norm" in name else ours[f"{name}/kernel"].T
    state[f"{theirs}.weight"], state[f"{theirs}.bias"] = weight, ours[f"{name}/bias"]


for stack, attentions in (("encoder", ["attn"]), ("decoder", ["attn", "cross"])):
    if pre_norm:
        add(f"{stack}.norm", f"{stack}_norm")
    else:
        getattr(model, stack).norm = None  # The paper has none here.
    for index in range(2):
        layer, block = f"{stack}.layers.{index}", f"{stack}_{index}"
        for number, part in enumerate([*attentions, "mlp"], 1):
            add(f"{layer}.norm{number}", f"{block}/{part}_norm")
        add(f"{layer}.linear1", f"{block}/mlp/expand")
        add(f"{layer}.linear2", f"{block}/mlp/project")
        for part, theirs in zip(attentions, ("self_attn", "multihead_attn"), strict=False):
            add(f"{layer}.{theirs}.out_proj", f"{block}/{part}/out")
            qkv = [f"{block}/{part}/{name}" for name in ("query", "key", "value")]
            state[f"{layer}.{theirs}.in_proj_weight"] = torch.cat(
                [ours[f"{n}/kernel"].T for n in qkv]
            )
            state[f"{layer}.{theirs}.in_proj_bias"] = torch.cat([ours[f"{n}/bias"] for n in qkv])
model.load_state_dict(state)

angles = torch.arange(4)[:, None] / 10_000 ** (torch.arange(0, 8, 2) / 8)
positions = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
padding = ours["source"] == 0
output = model(
    *(embedding[ours[side]] * 8**0.5 + positions for side in ("source", "target")),
    tgt_mask=model.generate_square_subsequent_mask(4),
    src_key_padding_mask=padding,
    memory_key_padding_mask=padding,
)
np.save(folder / "logits.npy", (output @ embedding.T).detach().numpy())
