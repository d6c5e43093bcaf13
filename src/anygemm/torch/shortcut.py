"""Repeats a layer's last product without describing its operands again.

At one token a product takes the GPU less time than it takes the host to view a tensor and find its
plan. PyTorch's own guard tells in one call whether that would give the same plan again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from anygemm import api
from anygemm.arrays import VECTOR_BYTES, Spec, is_traced, view
from anygemm.calls import Options
from anygemm.runtime.compile import plan_cache
from anygemm.tensor import QuantizedTensor


class _Known(NamedTuple):
    matches: Callable[..., bool]
    """Compares tensors' classes, types, devices, shapes, strides and `requires_grad`."""
    weight: Spec
    up: Spec | None
    reaches: tuple[int, int]
    """The bytes that the input and the bias span. Without a bias, the second is 0."""
    needs_gradient: bool
    era: object
    run: Callable[..., Tensor]


class Shortcut:
    """The product of [N, K] weights with one epilogue. It holds neither tensors nor addresses."""

    def __init__(self, options: Options = Options()) -> None:  # noqa: B008  (it is immutable)
        self._options = options
        self._known: _Known | None = None
        self._last: Spec | None = None

    def take(
        self, x: Any, weight: QuantizedTensor, bias: Any, up: QuantizedTensor | None = None
    ) -> Tensor | None:
        """Gives the product, or None if this call is not like the one that was learned."""
        if self._known is None:
            return None
        matches, of_weight, of_up, (of_x, of_bias), needs_gradient, era, run = self._known
        first, second = weight._view, None if up is None else up._view
        if (
            first.spec is not of_weight
            or (second and second.spec) is not of_up
            or (bias is None) == bool(of_bias)
            or is_traced(torch)
            or torch._C._is_any_autocast_enabled()
            or not (matches(x) if bias is None else matches(x, bias))
            or (needs_gradient and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or era is not _era()
        ):
            return None
        a, c = _address(x, of_x), 0 if bias is None else _address(bias, of_bias)
        if not a or (of_bias and not c):
            return None
        return run(a, first.pointer, c, second.pointer if second else 0)

    def learn(
        self, x: Tensor, weight: QuantizedTensor, bias: Any, up: QuantizedTensor | None = None
    ) -> None:
        """Notes a call that has just been made the long way."""
        tensors = [x] if bias is None else [x, bias]
        a, *c = specs = [view(y, "input").spec for y in tensors]
        # A guard takes a while to make, so inputs that keep changing get none.
        is_repeated, self._last = a is self._last, a
        is_plain = all(y.aligned and y.span[1] for y in specs) and not any(
            map(Tensor.is_neg, tensors)
        )
        if not (is_repeated and is_plain):
            return
        guards = TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(y.shape) for y in tensors],
            dynamic_dims_strides=[list(y.stride()) for y in tensors],
        )
        b, second = weight.mT._view.spec, None if up is None else up.mT._view.spec
        self._known = _Known(
            guards.check,
            weight._view.spec,
            None if up is None else up._view.spec,
            (a.span[1], c[0].span[1] if c else 0),
            any(y.needs_gradient for y in specs),
            _era(),
            api.by_addresses(self._options, a, b, c[0] if c else None, second),
        )


def _address(x: Tensor, reach: int) -> int:
    """Gives 0 for a tensor that is not aligned, or whose storage has been freed or cut short."""
    pointer, storage = x.data_ptr(), x.untyped_storage()
    is_whole = pointer + reach <= storage.data_ptr() + storage.nbytes()
    return pointer if is_whole and not pointer % VECTOR_BYTES else 0


@plan_cache
def _era() -> object:
    """Gives an object that changes whenever plans are forgotten, as for a new number of threads."""
    return object()
