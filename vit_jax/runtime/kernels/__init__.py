"""Kernels: faster ways to compute what `models/` says. Without them, only the speed would change.

While a model is traced, an interceptor puts each kernel of `table.py` in its method's place, but
only if `guard.py` finds that the method still computes the kernel's formula.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn

from vit_jax.messages import say_once
from vit_jax.models.backbone import is_block
from vit_jax.runtime.kernels import guard
from vit_jax.runtime.kernels.table import KERNELS, Kernel


@dataclasses.dataclass(frozen=True)
class LayerOptions:
    kernels_for: str | None = None  # The platform whose kernels to use.
    remat: bool = False
    skip_unread: bool = False  # See `unread.py`.
    first_kernels: tuple[Kernel, ...] = ()  # Only these may change what is computed, by rounding.

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        kernels = KernelInterceptor(self.kernels_for, self.first_kernels)
        with nn.intercept_methods(self._remat()), nn.intercept_methods(kernels):
            yield

    def _remat(self) -> Callable[..., Any]:
        inside: set[tuple[str, ...]] = set()

        def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            layer = context.module
            wanted = self.remat and context.method_name == "__call__" and is_block(layer)
            if not wanted or layer.path in inside:
                return method(*args, **kwargs)
            inside.add(layer.path)  # The call below comes through here again.
            output = nn.remat(lambda block, *args: block(*args, **kwargs))(layer, *args)
            inside.remove(layer.path)
            return output

        return intercept


class KernelInterceptor:
    """An interceptor, for `flax.linen.intercept_methods`."""

    def __init__(self, platform: str | None, first: tuple[Kernel, ...] = ()) -> None:
        self.kernels, self.busy, self.innermost = [*first, *KERNELS.get(platform, [])], False, False

    def __call__(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if method is not context.orig_method:  # A kernel would bypass the interceptors within.
            return self._from_within(method, args, kwargs)
        for kernel in self.kernels:
            usable = context.method_name == kernel.method and self._may_use(
                kernel, context, args, kwargs
            )
            if usable and (output := kernel.fast(layer, *args, **kwargs)) is not None:
                return output
        return method(*args, **kwargs)

    def _from_within(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Intercepts the layers that this call uses once more, after all the others."""
        if self.innermost:
            return method(*args, **kwargs)
        self.innermost = True
        try:
            with nn.intercept_methods(self):
                return method(*args, **kwargs)
        finally:
            self.innermost = False

    def _may_use(self, kernel: Kernel, context: Any, args: Any, kwargs: Any) -> bool:
        layer, live = context.module, context.orig_method.func  # Under `super()`, the parent's.
        if self.busy or not isinstance(layer, kernel.layer) or layer.is_initializing():
            return False
        if not kernel.formula:
            return type(layer) is kernel.layer and len(args) == 1 and not kwargs
        if not kernel.wanted(layer, **kwargs):
            return False
        self.busy = True  # The guard's own trace comes through this interceptor too.
        try:
            same = guard.computes(layer, live, kernel.formula, args, kwargs)
        finally:
            self.busy = False
        if not same:
            say_once(
                f"Note: {type(layer).__name__}.{kernel.method} uses the reference implementation "
                f"and not a kernel, because it no longer computes just {kernel.stands_for}."
            )
        return same
