"""Kernels: faster ways to compute what `models/` says. Without them, only the speed would change.

While a model is traced, an interceptor puts each kernel of `table.py` in its method's place, but
only if `guard.py` finds that the method still computes the kernel's formula.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from vit_jax.messages import say_once
from vit_jax.models.conventions import is_block
from vit_jax.runtime.kernels import guard
from vit_jax.runtime.kernels.table import KERNELS, Kernel


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    kernels_for: str | None = None  # The platform whose kernels to use.
    remat: bool = False
    skip_unread: bool = False  # See `unread.py`.
    first_kernels: tuple[Kernel, ...] = ()  # Tried first. Only these may round more coarsely.

    def applied(self) -> Any:
        """Returns a context within which models are traced with these options."""
        kernels = [*self.first_kernels, *KERNELS.get(self.kernels_for, [])]
        return nn.intercept_methods(KernelInterceptor(kernels, self.remat))


@dataclasses.dataclass
class KernelInterceptor:
    """An interceptor, for `flax.linen.intercept_methods`."""

    kernels: list[Kernel]
    remat: bool
    is_paused: bool = False  # While the guard traces, or while an inner copy does the work.
    recomputed: set[tuple[str, ...]] = dataclasses.field(default_factory=set)

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if self.is_paused:
            return method(*args, **kwargs)
        if method is not context.orig_method:
            # The model has added an interceptor of its own, which a kernel here would bypass.
            return self._from_within(method, args, kwargs)
        is_recomputed = self.remat and context.method_name == "__call__" and is_block(layer)
        if is_recomputed and layer.path not in self.recomputed:
            self.recomputed.add(layer.path)  # The call below comes through here again.
            output = nn.remat(lambda block, *args: block(*args, **kwargs))(layer, *args)
            self.recomputed.remove(layer.path)
            return output
        for kernel in self.kernels:
            if context.method_name == kernel.method and self._may_use(
                kernel, context, args, kwargs
            ):
                output = kernel.fast(layer, *args, **kwargs)
                if output is not None:
                    return output
        return method(*args, **kwargs)

    def _from_within(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes the call with a copy of this interceptor that comes after all the others."""
        inner = dataclasses.replace(self)
        self.is_paused = True
        try:
            with nn.intercept_methods(inner):
                return method(*args, **kwargs)
        finally:
            self.is_paused = False

    def _may_use(self, kernel: Kernel, context: Any, args: Any, kwargs: Any) -> bool:
        layer = context.module
        if not isinstance(layer, kernel.layer) or layer.is_initializing():
            return False
        if not kernel.formula:
            return type(layer) is kernel.layer and len(args) == 1 and not kwargs
        if not kernel.wanted(layer, **kwargs):
            return False
        live = context.orig_method.func  # In a call through `super()`, the parent class's method.
        self.is_paused = True  # The guard's own trace comes through this interceptor too.
        try:
            same = guard.computes(layer, live, kernel.formula, args, kwargs)
        finally:
            self.is_paused = False
        if not same:
            say_once(
                f"Note: {type(layer).__name__}.{kernel.method} uses the reference implementation "
                f"and not a kernel, because it no longer computes just {kernel.stands_for}."
            )
        return same
