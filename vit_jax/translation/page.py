"""The `explain` page of a translator: its three kinds of attention, for each sentence."""

from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from vit_jax.data.special_tokens import SOS
from vit_jax.messages import printable
from vit_jax.translation.figure import translated
from vit_jax.translation.translator import Translator
from vit_jax.viz.attention import NoAttention
from vit_jax.viz.explain import chosen
from vit_jax.viz.tour.page import budget_that_fits, layer_of, packed_layer, page_of, recording_heads

KINDS = {
    "encoder": ("encoder", "attn"),
    "decoder": ("decoder", "attn"),
    "cross": ("decoder", "cross"),
}


def sentence_page(
    model: Translator, title: str, sentences: list[str], layer: int | None, head: int | None
) -> str:
    module = model.module
    chosen("layer", layer, module.depth)  # Each refuses a number that the model lacks.
    chosen("head", head, module.num_heads)
    pairs = [translated(model, sentence) for sentence in sentences]
    lengths = np.array([len(source) + len(target) for source, target in pairs])
    numbers = (module.num_heads * lengths**2 + 3 * module.width * lengths).sum()
    budget = budget_that_fits(int(numbers), module.depth, layer)

    @jax.jit
    def look(variables: Any, source: jax.Array, inputs: jax.Array) -> Any:
        with recording_heads() as recorded:
            _, sown = module.apply(variables, source, inputs, train=False, mutable="intermediates")
        return flatten_dict(sown.get("intermediates", {})), recorded

    cases = []
    for sentence, (source, target) in zip(sentences, pairs, strict=True):
        inputs = [SOS, *target[:-1]]
        traced = look(model.variables, np.array([source]), np.array([inputs]))
        sown, recorded = jax.device_get(traced)
        case: dict[str, Any] = {"name": printable(sentence)}
        case["translation"] = printable(model.tokenizer.decode(target))
        for name, tokens in (("source", source), ("inputs", inputs), ("target", target)):
            case[name] = [printable(x.strip("▁") or "▁") for x in model.tokenizer.pieces(tokens)]
        layers: list[dict[str, Any]] = [{} for _ in budget.layers]
        for kind, (stack, name) in KINDS.items():
            for kinds, index in zip(layers, budget.layers, strict=True):
                path = f"{stack}_{index}", name
                if (*path, "attention") not in sown:
                    raise NoAttention("This model's layers do not sow their attention weights.")
                found = layer_of(sown[*path, "attention"][0][0], recorded.get(path, {}))
                kinds[kind] = packed_layer(found, budget.bits)
        cases.append(case | {"layers": layers})
    about = {"budget": budget, "heads": module.num_heads}
    about |= {"start": {"layer": budget.layers[-1] if layer is None else layer, "head": head or 0}}
    return page_of("translation/page", title, model, about | {"module": module}, cases)
