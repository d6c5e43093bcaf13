"""An embedding whose table stays quantized."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from anygemm.arrays import is_traced
from anygemm.tensor import QuantizedTensor
from anygemm.torch import operators
from anygemm.torch.packed import PackedLayer
from anygemm.torch.variants import blank
from anygemm.torch.weight import Table

_EMPTY = "_empty"


class Embedding(PackedLayer, nn.Embedding):  # type: ignore[misc]
    """Looks up rows of a [tokens, width] weight, and decodes only those."""

    _original_class = nn.Embedding

    def __init__(self, weight: QuantizedTensor, padding_idx: int | None = None) -> None:
        nn.Module.__init__(self)
        self._check(weight)
        self._load(weight)
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or is_traced(torch):
            return operators.take(input, self._data, self._layout, self.embedding_dim, self._dtype)
        return operators.look_up(self._held, input, self._dtype)

    def add_empty_parameter(self) -> None:
        """Tells a model its type and device, if it has no other parameter. It is not saved."""
        self.register_parameter(
            _EMPTY, nn.Parameter(self._data.new_empty(0, dtype=self._dtype), False)
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.format}"

    def _check(self, weight: Any) -> None:
        if not isinstance(weight, QuantizedTensor) or weight.ndim != 2 or weight.axis != -1:
            raise TypeError(
                "weight must be a QuantizedTensor of [tokens, width], with blocks along its rows"
            )

    def _dense_class(self) -> type[nn.Module]:
        return self._original_class  # type: ignore[no-any-return]

    def _release(self) -> None:
        super()._release()
        self._parameters.pop(_EMPTY, None)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.pop(prefix + _EMPTY, None)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        own = {prefix + name: x for name, x in self._parameters.items() if name == _EMPTY}
        super()._load_from_state_dict(state | own, prefix, *others)

    def _hold(self, held: QuantizedTensor, data: Tensor) -> None:
        super()._hold(held, data)
        self._weight = Table(held, self)
        self.num_embeddings, self.embedding_dim = held.shape


def embedding_for(original: nn.Embedding, weight: QuantizedTensor) -> Embedding:
    """Keeps what a subclass does around its look-up, such as Gemma's scaling."""
    kind = type(original)
    made: Embedding = (
        object.__new__(Embedding) if kind is nn.Embedding else blank(kind, kind, Embedding)
    )
    Embedding.__init__(made, weight, original.padding_idx)
    made.scale_grad_by_freq, made.sparse = original.scale_grad_by_freq, original.sparse
    return made
