"""A layer's `weight`, for the many programs that treat it as a tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from anygemm.tensor import QuantizedTensor

_NEED_OWN_STORAGE = ("data_ptr", "untyped_storage", "grad", "requires_grad_", "register_hook")


class Weight(QuantizedTensor):
    """A quantized weight that stays packed in products, and is dequantized for other operations.

    Writing to it, as merging an adapter does, makes its layer dense: rounding the new values back
    to the format would erase a small change.
    """

    _is_hf_initialized = True
    """This flag stops transformers from filling the weight with random numbers."""

    def __init__(self, tensor: QuantizedTensor, layer: nn.Module) -> None:
        self._held, self._view, self._layer = tensor, tensor._view, weakref.ref(layer)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the dense weight that this one stands for."""
        layer = self._layer()
        return torch.float32 if layer is None else layer._dtype

    @property
    def data(self) -> Tensor:
        layer = self._layer()
        if layer is not None and isinstance(layer.weight, Tensor):
            return layer.weight.data
        # An inference tensor has no version counter, by which writes are detected.
        with torch.inference_mode(False):
            values = self.dequantize(self.dtype)
            return _Watched.over(values, _Watch(self, values))

    @data.setter
    def data(self, values: Tensor) -> None:
        layer, values = self._layer(), values.as_subclass(Tensor)
        if layer is not None and isinstance(layer.weight, Tensor):
            layer.weight.data = values
        elif layer is not None:
            layer.become_dense(values)

    def holder(self) -> Any:
        """Gives its layer, unless that has since taken another weight or become dense."""
        layer = self._layer()
        return layer if layer is not None and vars(layer).get("_held") is self._held else None

    def to(self, *arguments: Any, **options: Any) -> Any:
        given = (*arguments, *options.values())
        if any(isinstance(x, torch.dtype | Tensor) for x in given):
            return self.data.to(*arguments, **options)
        return super().to(*arguments, **options)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.data[index] = values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _NEED_OWN_STORAGE or not hasattr(Tensor, name):
            raise AttributeError(f"a quantized weight has no {name}; dequantize its layer first")
        return getattr(self.data, name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any, options: Any = None
    ) -> Any:
        product = super().__torch_function__(function, types, arguments, options)
        if product is not NotImplemented:
            return product
        arguments, options = tree_map_only(Weight, lambda x: x.data, (arguments, options or {}))
        return function(*arguments, **options)


def _on_values(name: str) -> Callable[..., Tensor]:
    return lambda self, *others: getattr(self.data, name)(*others)


def _in_place(name: str) -> Callable[..., Tensor]:
    """Gives the layer's new parameter, since `layer.weight += x` goes on to assign the result."""

    def write(self: Weight, other: Any) -> Tensor:
        values, layer = getattr(self.data, name)(other), self._layer()
        return values if layer is None else layer.weight

    return write


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Weight, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "neg"):
    setattr(Weight, f"__{_name}__", _on_values(f"__{_name}__"))


class Table(Weight):
    """An embedding's weight, from which models also read rows by indexing."""

    def __getitem__(self, index: Any) -> Tensor:
        row, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(row) is not int:
            return self.data[index]
        # One row is not worth decoding them all. As an inference tensor, it refuses writes.
        with torch.inference_mode():
            return self.take(row, self.dtype)[tuple(rest)]


class _Watch:
    def __init__(self, weight: Weight, values: Tensor) -> None:
        self.weight, self.values, self.version = weight, values, values._version

    def hand_over_writes(self) -> None:
        if self.values._version == self.version:
            return
        self.version, layer = self.values._version, self.weight._layer()
        if layer is not None and self.weight.holder():
            layer.become_dense(self.values)
        elif layer is not None and layer.weight.data_ptr() != self.values.data_ptr():
            raise RuntimeError("this weight has changed since it was read; read it again")


class _Watched(Tensor):  # type: ignore[misc]
    """A weight's dequantized values, or a view of them. A write makes the layer dense."""

    watch: _Watch

    @staticmethod
    def over(values: Tensor, watch: _Watch) -> _Watched:
        watched: _Watched = values.as_subclass(_Watched)
        watched.watch = watch
        return watched

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        watches = [x.watch for x in tree_leaves((arguments, options)) if isinstance(x, _Watched)]

        def watched(x: Tensor) -> Tensor:
            views = (w for w in watches if x._base is w.values and type(x) is Tensor)
            return next((cls.over(x, watch) for watch in views), x)

        with torch._C.DisableTorchFunctionSubclass():
            # These two give the same memory without making a view of it.
            if function in (Tensor.detach, Tensor.data.__get__):
                return arguments[0]
            result = function(*arguments, **(options or {}))
            for watch in watches:
                watch.hand_over_writes()
            if isinstance(result, np.ndarray):  # Writes through NumPy would go unseen.
                result.flags.writeable = False
            return tree_map_only(Tensor, watched, result)
