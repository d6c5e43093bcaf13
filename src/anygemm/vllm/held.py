"""A weight in the form that our PyTorch operators take, and the sizes to compile for it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from anygemm.arrays import Spec, view
from anygemm.problem.dynamic import bucket_bound
from anygemm.tensor import QuantizedTensor
from anygemm.torch import operators


class Held(nn.Module, WeightReloadValidator):  # type: ignore[misc]
    """An [N, K] or [E, N, K] weight. It is a module so that vLLM's compiler finds its bytes."""

    def __init__(self, weight: QuantizedTensor | Tensor) -> None:
        super().__init__()
        self.outputs, self.inputs = map(int, weight.shape[-2:])
        if isinstance(weight, QuantizedTensor):
            weight, data = operators.in_torch(weight)
            self.layout = operators.describe(weight)
            self.spec: Spec = weight.mT._view.spec
        else:
            data, self.layout, self.spec = weight, "", view(weight.mT, "weight").spec
        self.data = nn.Parameter(data, requires_grad=False)

    def validate_weight_reload(self) -> None:
        """vLLM asks each module this before it loads new weights into a running model."""
        raise ValueError("anygemm cannot reload a model's weights; start a new engine")


def each_bucket(rows: Tensor) -> Iterator[Tensor]:
    """Gives the first rows of a tensor, once for each bucket of M that has a plan of its own."""
    m, device = 0, view(rows, "rows").spec.device
    while m < len(rows):
        m = min(bucket_bound(m + 1, device), len(rows))
        yield rows[:m]


def placeholder(device: torch.device) -> nn.Parameter:
    """Replaces a packed layer's weight, from which vLLM's LoRA layers take their device."""
    return nn.Parameter(torch.empty(0, device=device), requires_grad=False)
