"""A model's own gated MLP, in two launches: gate and up with their epilogue, and then down."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from anygemm.torch import fusing, gates, operators
from anygemm.torch.linear import Linear, autocast
from anygemm.torch.variants import become, variant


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
        ups = [self._modules[name] for name in gate.ups]
        is_as_traced = gate.facts.hold_for(self) and self._original_class.forward is gate.forward
        if not (is_as_traced and fusing.can_feed(ups) and isinstance(x, Tensor)):
            return None
        first, last, biases = ups[0], ups[-1], [up.bias for up in ups]
        if not fusing.only_infers(x, *biases):
            return None
        x, bias, is_pair = autocast(x), fusing.joined(biases), len(ups) == 2
        if not torch.compiler.is_compiling():
            second = last._held if is_pair else None
            return operators.gated_product(x, first._held, second, bias, gate.epilogue)
        data, width = last._data if is_pair else None, first.out_features * len(ups) // 2
        return operators.gated(x, first._data, data, bias, first._layout, gate.epilogue, width)

    def __getstate__(self) -> dict[str, Any]:
        """The code that was traced may have changed by the time that a pickle is read."""
        return {k: x for k, x in super().__getstate__().items() if k != "_gate"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gate = _gate_of(self, self._original_class)


def fuse_all(model: nn.Module) -> None:
    """Finds the gated MLPs that have packed layers, by what they compute."""
    for module in model.modules():
        kind: Any = type(module)
        if not isinstance(module, GatedMlp) and _gate_of(module, kind):
            become(module, variant(kind, GatedMlp, kind))
        if isinstance(module, GatedMlp):
            module._gate = _gate_of(module, module._original_class)


def unfuse_all(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GatedMlp):
            module.__dict__.pop("_gate", None)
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
