"""A loaded model's arrays, as flat `weights` and as nested `variables`. Either may be edited."""

from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from vit_jax.workdir.metadata import Weights


def are_same(one: Weights, other: Weights) -> bool:
    """Says whether both hold the very same arrays, under the same names."""
    return not _edits(one, other)


class HasWeights:
    """Both forms are plain dicts, as JAX and Flax expect. Reading one brings both up to date."""

    @property
    def weights(self) -> Weights:
        """The arrays by name, such as "params/head/kernel"."""
        self._share_edits()
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        self._weights = dict(weights)
        self._shared = dict(weights)  # What both forms held when they last agreed.
        self._variables: dict[str, Any] = unflatten_dict(weights, sep="/")

    @property
    def variables(self) -> dict[str, Any]:
        """The arrays as Flax takes them, to pass to `module.apply`."""
        self._share_edits()
        return self._variables

    @variables.setter
    def variables(self, variables: dict[str, Any]) -> None:
        self.weights = flatten_dict(variables, sep="/")

    def _share_edits(self) -> None:
        in_weights = _edits(self._shared, self._weights)
        in_variables = _edits(self._shared, flatten_dict(self._variables, sep="/"))
        for name, array in (in_variables | in_weights).items():
            _put(self._weights, name, array)
            _put(self._shared, name, array)
        for name, array in in_weights.items():
            *path, leaf = name.split("/")
            layer = self._variables
            for key in path:
                layer = layer.setdefault(key, {})
            _put(layer, leaf, array)


def _edits(before: Weights, now: Weights) -> dict[str, Any]:
    """Returns the arrays that are new or replaced, and None for each that was removed."""
    return {name: now.get(name) for name in before | now if now.get(name) is not before.get(name)}


def _put(arrays: dict[str, Any], name: str, array: Any) -> None:
    if array is None:
        arrays.pop(name, None)
    else:
        arrays[name] = array
