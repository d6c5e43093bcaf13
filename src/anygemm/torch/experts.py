"""A mixture of experts on `moe`, in place of one of transformers' own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from anygemm.torch import fusing, gates, operators
from anygemm.torch.interleaved import in_halves
from anygemm.torch.linear import autocast_type

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
NO_ADAPTER = (
    "this adapter rewrites the experts' parameters, which are packed; load with skip='experts'"
)
_LLAMA4 = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"


def holds_experts(module: nn.Module) -> bool:
    """Whether this is a module of transformers that keeps its experts in 3-D parameters."""
    is_described = all(hasattr(module, x) for x in ("_apply_gate", "is_transposed", "has_gate"))
    weights = [getattr(module, x) for x in PROJECTIONS if hasattr(module, x)]
    is_whole = len(weights) == 2 and all(isinstance(x, nn.Parameter) for x in weights)
    return is_whole and (is_described or full_name(type(module)) == _LLAMA4)


def full_name(kind: type) -> str:
    """Gives a class's full name, by which it can be recognized without importing its library."""
    return f"{kind.__module__}.{kind.__name__}"


def experts_for(original: nn.Module, projections: Mapping[str, nn.Module]) -> Experts:
    kind = EvenExperts if full_name(type(original)) == _LLAMA4 else Experts
    return kind(original, projections)


class Experts(nn.Module):  # type: ignore[misc]
    """A mixture of experts that never syncs with the host, so a CUDA graph can capture it."""

    def __init__(self, original: nn.Module, projections: Mapping[str, nn.Module]) -> None:
        """Takes the projections, the down projection last. `original` keeps only the gating."""
        super().__init__()
        for name in PROJECTIONS:
            for parameter in (name, f"{name}_bias"):
                original._parameters.pop(parameter, None)
        self.num_experts = len(projections["down_proj"].weight)
        self.gating = original
        for name, projection in projections.items():
            self.add_module(name, projection)
        *self._ups, _ = projections
        self.train(original.training)
        self._gate = gates.of_experts(original)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        fused = self._fused(hidden_states, top_k_index, top_k_weights)
        return self._unfused(hidden_states, top_k_index, top_k_weights) if fused is None else fused

    def _fused(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor | None:
        """Gives None if `moe` would leave out something that `_unfused` does."""
        gate, layers = self._gate, self._modules
        ups = [layers[name] for name in self._ups]
        down, gating = layers["down_proj"], layers["gating"]
        if not (
            gate is not None
            and fusing.can_feed(ups[0], ups[-1], len(ups))
            and fusing.is_plain(down)
            and gate.is_interleaved == ups[0].is_in_halves
            and gate.facts.hold_for(gating)
            and not getattr(gating, "has_post_expert_norm", False)
            and autocast_type(x) == x.dtype
        ):
            return None
        up_bias, down_bias = fusing.bias_of(ups[0], ups[-1], len(ups)), down._bias()
        if not fusing.only_infers(x, weights, up_bias, down_bias):
            return None
        if gate.is_interleaved and up_bias is not None:
            up_bias = in_halves(up_bias, 1)
        biases = up_bias, down_bias
        if not torch.compiler.is_compiling():
            held = [layer._held for layer in (*ups, down)]
            return operators.mixture(x, experts, weights, held, *biases, gate.epilogue)
        data, layouts = [up._data for up in ups], (ups[0]._layout, down._layout)
        return operators.moe(
            x, experts, weights, data, down._data, *biases, *layouts, gate.epilogue
        )

    def _unfused(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gating, (tokens, top_k) = self.gating, top_k_index.shape
        # Rows that no expert has must come last, where they give zeros.
        numbers = top_k_index.masked_fill(top_k_index < 0, self.num_experts)
        experts, order = numbers.flatten().sort(stable=True)
        ids = torch.arange(self.num_experts + 1, device=experts.device)
        bounds = torch.searchsorted(experts, ids)
        sizes, rows = bounds.diff(), hidden_states[order // top_k]
        up = self._up(rows, sizes)
        activated = gating._apply_gate(up) if gating.has_gate else gating.act_fn(up)
        down = self.down_proj(activated, sizes)
        if getattr(gating, "has_post_expert_norm", False):
            down = gating._apply_post_expert_norm(down, experts)
        unsorted = torch.empty_like(down).index_copy(0, order, down)
        by_token = unsorted.view(tokens, top_k, down.shape[-1])
        wide = torch.promote_types(down.dtype, torch.float32)
        return (by_token.to(wide) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.gating, name) if self._is_gatings(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A change to `act_fn` or `limit`, say, must reach the module whose code reads it."""
        if self._is_gatings(name):
            setattr(self.gating, name, value)
        else:
            super().__setattr__(name, value)

    def _is_gatings(self, name: str) -> bool:
        if name.startswith("_") and name != "_apply_gate":
            return False
        is_ours = name in self._modules or name in self.__dict__ or hasattr(type(self), name)
        return not is_ours and hasattr(self._modules.get("gating"), name)

    def __getstate__(self) -> dict[str, Any]:
        """The code that was traced may have changed by the time that a pickle is read."""
        return {k: x for k, x in super().__getstate__().items() if k != "_gate"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gate = gates.of_experts(self.gating)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if any(name.startswith((f"{prefix}lora_", f"{prefix}base_layer.")) for name in state):
            raise ValueError(f"{prefix[:-1]}: {NO_ADAPTER}")
        super()._load_from_state_dict(state, prefix, *others)

    def _up(self, rows: Tensor, sizes: Tensor) -> Tensor:
        ups = [getattr(self, name)(rows, sizes) for name in self._ups]
        return ups[0] if len(ups) == 1 else torch.cat(ups, dim=-1)


class EvenExperts(Experts):
    """Llama 4's experts, each of which is given an equal run of the rows."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.flatten(0, -2)
        sizes = torch.full((self.num_experts,), len(rows) // self.num_experts, device=rows.device)
        gate, up = self._up(rows, sizes).chunk(2, dim=-1)
        return self.down_proj(up * self.gating.act_fn(gate), sizes)
