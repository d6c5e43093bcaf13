"""A model's own gated MLP, in two launches: gate and up with their epilogue, and then down."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from anygemm.torch import fusing, gates, operators
from anygemm.torch.linear import Linear, autocast
from anygemm.torch.shortcut import Shortcut
from anygemm.torch.variants import become, variant

_TRACED = ("_gate", "_shortcut")


class GatedMlp(nn.Module):  # type: ignore[misc]
    """Joins the MLP's own class, whose `forward` runs whenever fusing could be wrong."""

    _gate: gates.Gate | None = None

    def forward(self, *arguments: Any, **options: Any) -> Any:
        gate = self._gate
        if gate is not None and len(arguments) == 1 and not options:
            hidden = self._gated(gate, arguments[0])
            if hidden is not None:
                return self._modules[gate.down](hidden)
        return super().forward(*arguments, **options)

    def _gated(self, gate: gates.Gate, x: Any) -> Tensor | None:
        layers = self._modules
        first, last, count = layers[gate.ups[0]], layers[gate.ups[-1]], len(gate.ups)
        is_as_traced = gate.facts.hold_for(self) and self._original_class.forward is gate.forward
        if not (is_as_traced and fusing.can_feed(first, last, count) and isinstance(x, Tensor)):
            return None
        bias, is_eager = fusing.bias_of(first, last, count), not torch.compiler.is_compiling()
        up = last._held if count == 2 else None
        if is_eager and (hidden := self._shortcut.take(x, first._held, bias, up)) is not None:
            return hidden
        if not fusing.only_infers(x, bias):
            return None
        x = autocast(x)
        if is_eager:
            hidden = operators.gated_product(x, first._held, up, bias, gate.epilogue)
            self._shortcut.learn(x, first._held, bias, up)
            return hidden
        data, width = last._data if count == 2 else None, first.out_features * count // 2
        return operators.gated(x, first._data, data, bias, first._layout, gate.epilogue, width)

    def _trace(self) -> None:
        self._gate = gate = _gate_of(self, self._original_class)
        if gate:
            self._shortcut = Shortcut(operators.options_with(gate.epilogue))

    def __getstate__(self) -> dict[str, Any]:
        """The code that was traced may have changed by the time that a pickle is read."""
        return {k: x for k, x in super().__getstate__().items() if k not in _TRACED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._trace()


def fuse_all(model: nn.Module) -> None:
    """Finds the gated MLPs that have packed layers, by what they compute."""
    for module in model.modules():
        kind: Any = type(module)
        if not isinstance(module, GatedMlp) and _gate_of(module, kind):
            become(module, variant(kind, GatedMlp, kind))
        if isinstance(module, GatedMlp):
            module._trace()


def unfuse_all(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GatedMlp):
            for name in _TRACED:
                module.__dict__.pop(name, None)
            become(module, module._original_class)


def _gate_of(module: nn.Module, kind: type[nn.Module]) -> gates.Gate | None:
    layers = {name: x for name, x in module.named_children() if isinstance(x, nn.Linear)}
    widths = sorted(x.out_features for x in layers.values())
    is_packed = any(isinstance(x, Linear) for x in layers.values())
    # The shapes keep us from running the code of modules that cannot be gated MLPs.
    is_likely = any(
        widths.count(x.in_features) >= 2 if len(layers) == 3 else 2 * x.in_features in widths
        for x in layers.values()
    )
    if not (is_packed and is_likely and len(layers) in (2, 3)):
        return None
    return gates.of_mlp(module, kind.forward, list(layers))
