"""Dense layers that replace a quantized one, or sit beside one in a mixture of experts."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from anygemm import api


class DenseExperts(nn.Module):  # type: ignore[misc]
    """One projection of a mixture of experts, with a weight of [E, N, K]."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, input: Tensor, group_sizes: Tensor) -> Tensor:
        return api.grouped_gemm(
            input, self.weight.mT, group_sizes, self.bias, out_dtype=input.dtype
        )


class TransposedLinear(nn.Linear):  # type: ignore[misc]
    """A linear layer whose weight is [N, K] in memory, but GPT-2's [K, N] in a `state_dict`."""

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state[f"{prefix}weight"].T.contiguous()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state = {name: x.T if name == f"{prefix}weight" else x for name, x in state.items()}
        super()._load_from_state_dict(state, prefix, *others)
