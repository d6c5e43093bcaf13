"""What linear layers and embeddings share: a packed weight that moves, saves and ties."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anygemm.arrays import TORCH
from anygemm.checkpoints import native
from anygemm.tensor import QuantizedTensor, in_library
from anygemm.torch import operators
from anygemm.torch.variants import become
from anygemm.torch.weight import Weight


class Tie:
    """The layers that share one packed copy, as dense ones would share a parameter."""

    def __init__(self) -> None:
        self.layers = weakref.WeakSet[PackedLayer]()
        self._saved_as = ""
        self._saved: Callable[[], Tensor | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tie, ()  # Each layer joins the copy as it is restored.

    def save(self, name: str, weight: QuantizedTensor, state: dict[str, Any]) -> None:
        """Gives every layer the same tensors in one state, so that a file holds them once."""
        earlier, first = self._saved_as + native.MARK, self._saved()
        if first is not None and state.get(f"{earlier}packed") is first:
            parts = {k.removeprefix(earlier): x for k, x in state.items() if k.startswith(earlier)}
            state.update({name + native.MARK + part: x for part, x in parts.items()})
        else:
            _save(name, weight, state)
            self._saved_as, self._saved = name, weakref.ref(state[f"{name}{native.MARK}packed"])


class PackedLayer(nn.Module):  # type: ignore[misc]
    """A layer whose weight is a `QuantizedTensor`, and is not trained."""

    _dtype = torch.float32
    """The type of the dense weight that it stands for."""
    _tie: Tie | None = None
    _is_hf_initialized = True

    @property
    def weight(self) -> QuantizedTensor:
        """Assigning another layer's weight ties the two, as it does dense layers."""
        return self._weight

    @weight.setter
    def weight(self, weight: QuantizedTensor) -> None:
        self._check(weight)
        if isinstance(weight, Weight) and weight.ndim == 2 and (source := weight.holder()):
            tie = source._tie or Tie()
            self._join(tie)
            source._join(tie)
            self._hold(source._held, source._data)
        else:
            self._join(None)
            self._load(weight)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """A parameter that is assigned as the weight makes this layer dense, and ends its tie."""
        if name == "weight" and isinstance(param, nn.Parameter):
            self._join(None)
            self.become_dense(param)
            self.weight = param
        else:
            super().register_parameter(name, param)

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` on a layer that has this name, and takes the device from it."""
        return self._data

    def dequantize(self) -> Tensor:
        return self.weight.dequantize(self._dtype)

    def become_dense(self, values: Tensor) -> None:
        """Turns into a dense layer in place, and so do those that are tied to it."""
        parameter = nn.Parameter(values.detach(), requires_grad=False)
        for layer in self._sharers():
            layer._release()
            become(layer, layer._dense_class())
            layer.register_parameter("weight", parameter)

    def reset_parameters(self) -> None:
        raise TypeError("quantized weights cannot be initialised; quantize a new layer instead")

    def _check(self, weight: Any) -> None:
        """Refuses a weight that this kind of layer cannot use."""
        raise NotImplementedError

    def _dense_class(self) -> type[nn.Module]:
        raise NotImplementedError

    def _join(self, tie: Tie | None) -> None:
        if self._tie:
            self._tie.layers.discard(self)
        self._tie = tie
        if tie:
            tie.layers.add(self)

    def _sharers(self) -> list[PackedLayer]:
        return list(self._tie.layers) if self._tie else [self]

    def _load(self, weight: QuantizedTensor) -> None:
        """Takes a weight as its users see it. A subclass may hold it in another order."""
        self._share(weight)

    def _share(self, weight: QuantizedTensor) -> None:
        held, data = operators.in_torch(weight)
        for layer in self._sharers():
            layer._hold(held, data)

    def _hold(self, held: QuantizedTensor, data: Tensor) -> None:
        self._held, self._data, self._layout = held, data, operators.describe(held)
        self._weight = Weight(held, self)

    def _release(self) -> None:
        for name in ("_held", "_weight", "_data", "_layout", "_tie", "_shortcut"):
            self.__dict__.pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        """The bytes are in a device's private layout, which must not reach a file."""
        state: dict[str, Any] = super().__getstate__()
        for name in ("_data", "_layout", "_shortcut"):
            state.pop(name, None)
        # Tied layers hold one object, which a pickle then has once.
        state["_weight"] = state.pop("_held")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._join(self._tie)
        self._share(self._weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and the like call."""
        probe = fn(self._data.new_empty(0, dtype=self._dtype))
        device, self._dtype = TORCH.view(probe).spec.device, probe.dtype
        if device != self._held.device:
            self._share(self._held.to(device))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        save = self._tie.save if self._tie else _save
        save(f"{prefix}weight", self.weight, destination)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        *_, missing, _, errors = others
        name = f"{prefix}weight"
        mine = {
            key: x for key, x in state.items() if key == name or key.startswith(name + native.MARK)
        }
        try:
            weight = mine[name] if name in mine else native.assemble(name, mine)
        except KeyError as error:
            missing.append(error.args[0])
        else:
            if not isinstance(weight, QuantizedTensor):
                errors.append(f"{name} is not quantized; load it first, and then call quantize_")
            elif weight.shape != self._held.shape:
                errors.append(f"{name} is {weight.shape}, but this layer's is {self._held.shape}")
            else:
                self._load(in_library(weight, TORCH, self._held.device))
        super()._load_from_state_dict(
            {k: x for k, x in state.items() if k not in mine}, prefix, *others
        )


def _save(name: str, weight: QuantizedTensor, state: dict[str, Any]) -> None:
    state.update({key: torch.as_tensor(x) for key, x in native.parts(name, weight).items()})


@nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _dequantize_for_training(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """PEFT trains a copy of each of its `modules_to_save`, so their weights must be parameters."""
    if isinstance(layer, PackedLayer) and name == "original_module":
        layer.become_dense(layer.dequantize())
