"""The masked autoencoder (He et al. 2022, arXiv:2111.06377): reconstruct hidden patches.

With most of an image gone, smearing the neighbours is not enough, and the model must know what
things look like. The encoder never sees a hidden patch, so a step costs a fraction of a usual one.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.messages import InputError
from vit_jax.models import EncoderBlock
from vit_jax.models.blocks import Tokens
from vit_jax.models.patch_dropout import kept_tokens
from vit_jax.models.positions import grid_sinusoids
from vit_jax.pretraining.task import Pretraining
from vit_jax.tasks.task import Augment

Patches = Float[Array, "batch patches pixels"]
HEAD_DIM = 32  # The width of each of the decoder's attention heads.


class Decoder(nn.Module):
    """Predicts the pixels of every patch from the encoded visible ones."""

    width: int
    depth: int
    grid: tuple[int, int]

    @nn.compact
    def __call__(
        self, visible: Tokens, indices: Int[Array, "batch visible"], pixels: int
    ) -> Patches:
        """Every hidden patch starts as one learned token. Only its position sets it apart."""
        mask_token = self.param("mask_token", nn.initializers.normal(0.02), (1, 1, self.width))
        scatter = jax.nn.one_hot(indices, self.grid[0] * self.grid[1], dtype=visible.dtype)
        is_visible = scatter.sum(axis=1)[..., None]
        visible = nn.Dense(self.width, name="narrow")(visible)
        x = jnp.einsum("bvp,bvw->bpw", scatter, visible) + (1 - is_visible) * mask_token
        x = x + grid_sinusoids(*self.grid, self.width)[None].astype(x.dtype)
        for index in range(self.depth):
            x = EncoderBlock(self.width // HEAD_DIM, 2.0, name=f"block_{index}")(x, train=True)
        return nn.Dense(pixels, name="pixel_head")(nn.LayerNorm(name="norm")(x))


class Mae(Pretraining):
    mask_ratio: float = 0.75  # The fraction of the patches that is hidden.
    decoder_heads: int = 2  # The decoder's number of heads, which also sets its width.
    decoder_depth: int = 2  # The decoder's number of blocks.
    # Reconstruct each patch's pattern, without its brightness and contrast (the paper's table 1d).
    normalize_patches: bool = True
    limits: ClassVar = {
        "mask_ratio": (0.01, 0.99),
        "decoder_heads": (1, 64),
        "decoder_depth": (1, 64),
    }

    def helper(self, model: nn.Module, size: tuple[int, int]) -> nn.Module:
        if not hasattr(model, "encode") or model.stem or model.patch_overlap:
            raise InputError(
                "task=mae needs a ViT without a stem or overlapping patches, through which hidden "
                "pixels would be seen. For this model, use simclr."
            )
        if model.window:
            raise InputError(
                "task=mae leaves patches out, and model.window needs them all. Set model.window=0."
            )
        rows, columns = model.patch_grid(size)
        num_visible = max(1, round(rows * columns * (1 - self.mask_ratio)))
        if num_visible == rows * columns:
            raise InputError(
                f"loss.mask_ratio={self.mask_ratio} hides none of {rows * columns} patch(es). "
                "Raise it, or lower model.patch_size."
            )
        return Decoder(HEAD_DIM * self.decoder_heads, self.decoder_depth, (rows, columns))

    def views(self, batch: dict[str, Any], augment: Augment) -> dict[str, Any]:
        return super().views(batch, augment) | {"keys": batch["keys"]}

    def forward(self, model: Any, batch: dict[str, Any]) -> Any:
        """Returns the reconstructed patches, the true ones, and a mask that is 1 where hidden."""
        decoder = batch["helper"]
        tokens = model.embed(batch["images"], train=True)
        true = _patchify(batch["images"], decoder.grid).astype(jnp.float32)
        num_learned = len(model.learned)  # Such as the class token. They come before the patches.
        num_patches = true.shape[1]
        num_registers = tokens.shape[1] - num_learned - num_patches  # They come after the patches.

        def choose(key: jax.Array) -> jax.Array:
            return kept_tokens(key, 1, num_learned, num_patches, num_registers, self.mask_ratio)[0]

        kept = jax.vmap(choose)(batch["keys"])  # [batch, learned tokens and visible patches]
        tokens = jnp.take_along_axis(tokens, kept[..., None], axis=1)
        if model.positions_in_attention:
            coords = model.token_coords(*decoder.grid)[0, kept]
            encoded = model.encode(tokens, train=True, coords=coords)
        else:
            encoded = model.encode(tokens, train=True)
        patches = slice(num_learned, kept.shape[1] - num_registers)
        indices = kept[:, patches] - num_learned
        hidden = 1 - jax.nn.one_hot(indices, num_patches).sum(axis=1)
        return decoder(encoded[:, patches], indices, true.shape[-1]), true, hidden

    def loss(self, outputs: Any, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns each image's mean squared error over its hidden patches."""
        reconstructed, true, hidden = outputs
        mean, std = self._mean_and_std(true)
        errors = ((reconstructed - (true - mean) / std) ** 2).mean(axis=-1)
        return {"loss": (errors * hidden).sum(axis=-1) / hidden.sum(axis=-1)}

    def _mean_and_std(self, true: Patches) -> tuple[Any, Any]:
        if not self.normalize_patches:
            return 0.0, 1.0
        return true.mean(axis=-1, keepdims=True), (true.var(axis=-1, keepdims=True) + 1e-4) ** 0.5

    def pictures(self, outputs: Any, batch: dict[str, Any]) -> dict[str, jax.Array]:
        reconstructed, true, hidden = outputs
        images = batch["images"]
        mean, std = self._mean_and_std(true)

        def with_hidden_patches(filling: Any) -> Array:
            patches = jnp.where(hidden[..., None], filling, true)
            return _unpatchify(patches, batch["helper"].grid, images.shape)

        given = ", given each patch's mean and contrast" if self.normalize_patches else ""
        return {
            "Originals": images,
            "What the encoder sees": with_hidden_patches(0.0),
            f"Reconstructions{given}": with_hidden_patches(reconstructed * std + mean),
        }


def _patchify(images: Array, grid: tuple[int, int]) -> Patches:
    rows, columns = grid
    cells = images.reshape(len(images), rows, images.shape[1] // rows, columns, -1)
    return cells.swapaxes(2, 3).reshape(len(images), rows * columns, -1)


def _unpatchify(patches: Patches, grid: tuple[int, int], shape: tuple[int, ...]) -> Array:
    rows, columns = grid
    cells = patches.reshape(len(patches), rows, columns, shape[1] // rows, -1)
    return cells.swapaxes(2, 3).reshape(shape)
