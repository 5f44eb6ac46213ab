"""The equations of another library's ViT, which no edit to `models/` changes.

Only weights are exported. If the model's code no longer computes this, they would be misread.
"""

import numpy as np
from scipy import special

from vit_jax.models import ViT
from vit_jax.workdir.metadata import Weights

_ACTIVATIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def fixed_vit(sizes: ViT, params: Weights, images: np.ndarray) -> np.ndarray:
    def dense(x: np.ndarray, name: str) -> np.ndarray:
        return x @ params[f"{name}/kernel"].reshape(x.shape[-1], -1) + params[f"{name}/bias"]

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + sizes.norm_eps)
        return x * params[f"{name}/scale"] + params[f"{name}/bias"]

    def logits(image: np.ndarray) -> np.ndarray:
        side, heads = sizes.patch_size, sizes.num_heads
        grid = image.reshape(len(image) // side, side, -1, side, 3).swapaxes(1, 2)
        x = np.r_[params["cls_token"][0], dense(grid.reshape(-1, 3 * side**2), "patches")]
        x, count = x + params["positions"][0], len(x)
        x = np.r_[x, params.get("register_tokens/tokens", x[None, :0])[0]]
        for block in (f"block_{index}" for index in range(sizes.depth)):
            y = norm(x, f"{block}/attn_norm")
            query, key, value = (
                dense(y, f"{block}/attn/{name}").reshape(len(x), heads, -1).swapaxes(0, 1)
                for name in ("query", "key", "value")
            )
            y = special.softmax(query @ key.mT * query.shape[-1] ** -0.5, axis=-1) @ value
            y = dense(y.swapaxes(0, 1).reshape(x.shape), f"{block}/attn/out")
            x = x + y * params.get(f"{block}/attn_scale", 1)
            y = dense(norm(x, f"{block}/mlp_norm"), f"{block}/mlp/expand")
            y = dense(_ACTIVATIONS[sizes.activation](y), f"{block}/mlp/project")
            x = x + y * params.get(f"{block}/mlp_scale", 1)
        x = norm(x, "norm")
        return dense(np.r_[x[0], x[1:count].mean(0)] if "mean" in sizes.pool else x[0], "head")

    return np.stack([logits(image) for image in images])
