"""A linear layer whose weights stay quantized."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor, nn

from anygemm.arrays import has_tangent, is_traced, to_torch
from anygemm.formats import Format, as_format
from anygemm.tensor import QuantizedTensor, quantize
from anygemm.torch import operators
from anygemm.torch.dense import DenseExperts, TransposedLinear
from anygemm.torch.packed import PackedLayer
from anygemm.torch.shortcut import Shortcut


class Linear(PackedLayer, nn.Linear):  # type: ignore[misc]
    """`x @ weight.T + bias`. The weight is [N, K], or [E, N, K] for experts, and is not trained.

    `activations` names a format to which each input is quantized first.
    """

    is_in_halves = False
    """Whether it holds the even rows of its weight before the odd ones."""
    _stays_float32 = False
    """Whether its results would overflow the 16 bits that the rest of its model has."""
    _saves_transposed = False
    """Whether it stands for GPT-2's kind of layer, whose dense weight is [K, N] in a file."""

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activations: str | Format | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self._check(weight)
        self._load(weight)
        self.activations = None if activations is None else as_format(activations)
        if bias is not None and not isinstance(bias, nn.Parameter):
            held = bias if isinstance(bias, Tensor) else to_torch(bias.copy(), weight.device)
            bias = nn.Parameter(held.detach())
        if bias is not None and bias.shape != weight.shape[:-1]:
            raise ValueError(
                f"bias is {tuple(bias.shape)}, but this weight needs {weight.shape[:-1]}"
            )
        self.register_parameter("bias", bias)
        if bias is not None and bias.dtype.is_floating_point:
            self._dtype = bias.dtype

    @classmethod
    def from_float(
        cls,
        layer: nn.Linear,
        format: str | Format,
        *,
        rule: str | None = None,
        activations: str | Format | None = None,
    ) -> Self:
        """Quantizes a layer's weight into a new layer, which shares its bias."""
        made = cls(quantize(layer.weight, format, rule=rule), layer.bias, activations=activations)
        made._dtype = layer.weight.dtype
        return made.train(layer.training)  # type: ignore[no-any-return]

    @property
    def activations(self) -> Format | None:
        return operators.format_from_text(self._activations) if self._activations else None

    @activations.setter
    def activations(self, format: Format | None) -> None:
        self._activations = operators.format_as_text(format) if format else ""

    def forward(self, input: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        """Experts take `group_sizes`, as `grouped_gemm` does."""
        bias = self._bias()
        is_special = group_sizes is not None or self._activations or self._stays_float32
        may_repeat = not (is_special or torch.compiler.is_compiling())
        if may_repeat and (y := self._shortcut.take(input, self._held, bias)) is not None:
            return y
        x = autocast(input)
        return self.multiply(x, bias, group_sizes, self._dtype if self._stays_float32 else x.dtype)

    def multiply(
        self, x: Tensor, bias: Tensor | None, sizes: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if self._has_experts != (sizes is not None):
            raise ValueError(
                "group_sizes must be given for a weight of [E, N, K], and only for that"
            )
        needs_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
        needs_gradient = needs_gradient and torch.is_grad_enabled()
        is_compiled = torch.compiler.is_compiling()
        if is_compiled or needs_gradient or is_traced(torch):
            _check_no_tangent(x, bias)
            shape = self._layout, self.out_features, False
            # An exported or traced program may be asked for gradients later.
            infers = is_compiled and not needs_gradient and not operators.is_exporting()
            operator = operators.infer if infers else operators.linear
            return operator(x, self._data, bias, sizes, *shape, self._activations, dtype)
        # Going through PyTorch's dispatcher would take longer than a small product.
        y = operators.product(x, self._held.mT, bias, sizes, self._activations, dtype)
        if sizes is None and not self._activations and dtype == x.dtype:
            self._shortcut.learn(x, self._held, bias)
        return y

    def extra_repr(self) -> str:
        activations = f", activations={self.activations}" if self.activations else ""
        bias = self.bias is not None
        return f"{self.weight.shape}, format={self.weight.format}, bias={bias}{activations}"

    def _bias(self) -> Tensor | None:
        """Spares the time that `nn.Module` takes to find a parameter."""
        bias = self._parameters.get("bias", ...)
        return self.bias if bias is ... else bias

    def _check(self, weight: Any) -> None:
        if not isinstance(weight, QuantizedTensor) or weight.ndim not in (2, 3):
            raise TypeError(
                "weight must be a QuantizedTensor of [N, K] or [E, N, K]; see anygemm.quantize"
            )

    def _dense_class(self) -> type[nn.Module]:
        if self._has_experts:
            return DenseExperts
        return TransposedLinear if self._saves_transposed else nn.Linear

    def _hold(self, held: QuantizedTensor, data: Tensor) -> None:
        super()._hold(held, data)
        self.out_features, self.in_features = held.shape[-2:]
        self._shortcut = Shortcut()
        self._has_experts = held.ndim == 3
        self._can_pair = held.axis == -1 and not held.format.permuted


def _check_no_tangent(*tensors: Tensor | None) -> None:
    """PyTorch would take an operator's tangent to be zero. Nested transforms hide theirs."""
    if torch.autograd.forward_ad._current_level >= 0:
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        if any(x is not None and (has_tangent(x) or is_wrapped(x)) for x in tensors):
            raise TypeError("a quantized layer has no forward-mode gradients; dequantize it first")


def autocast_type(x: Tensor) -> torch.dtype:
    kind = "cpu" if x.is_cpu else "cuda"
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def autocast(x: Tensor) -> Tensor:
    dtype = autocast_type(x)
    return x if dtype == x.dtype else x.to(dtype)
