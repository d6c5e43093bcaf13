"""A linear layer whose weights stay quantized."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from anygemm.arrays import TORCH, has_tangent, is_traced, to_torch
from anygemm.checkpoints import native
from anygemm.formats import Format, as_format
from anygemm.tensor import QuantizedTensor, in_library, quantize
from anygemm.torch import operators
from anygemm.torch.dense import DenseExperts, TransposedLinear
from anygemm.torch.weight import Weight


class Linear(nn.Linear):  # type: ignore[misc]
    """`x @ weight.T + bias`. The weight is [N, K], or [E, N, K] for experts, and is not trained.

    `activations` names a format to which each input is quantized first.
    """

    _dtype = torch.float32
    """The type of the dense weight that it stands for."""
    _stays_float32 = False
    """Whether its results would overflow the 16 bits that the rest of its model has."""
    _saves_transposed = False
    """Whether it stands for GPT-2's kind of layer, whose dense weight is [K, N] in a file."""
    _is_hf_initialized = True

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activations: str | Format | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.weight = weight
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
    def weight(self) -> QuantizedTensor:
        return self._weight

    @weight.setter
    def weight(self, weight: QuantizedTensor) -> None:
        if not isinstance(weight, QuantizedTensor) or weight.ndim not in (2, 3):
            raise TypeError(
                "weight must be a QuantizedTensor of [N, K] or [E, N, K]; see anygemm.quantize"
            )
        held, self._data = operators.in_torch(weight)
        self._weight = Weight(held, self)
        self._layout = operators.describe(self._weight)
        self.out_features, self.in_features = weight.shape[-2:]
        self._has_experts = weight.ndim == 3

    @property
    def activations(self) -> Format | None:
        return operators.format_from_text(self._activations) if self._activations else None

    @activations.setter
    def activations(self, format: Format | None) -> None:
        self._activations = operators.format_as_text(format) if format else ""

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` on a layer that has this name, and takes the device from it."""
        return self._data

    def dequantize(self) -> Tensor:
        return self._weight.dequantize(self._dtype)

    def become_dense(self, values: Tensor) -> None:
        """Turns into a dense layer in place, so that whatever holds this one sees the change."""
        kind = DenseExperts if self._has_experts else TransposedLinear
        for name in ("_weight", "_data", "_layout"):
            delattr(self, name)
        self.__class__ = kind if self._has_experts or self._saves_transposed else nn.Linear
        self.register_parameter("weight", nn.Parameter(values.detach(), requires_grad=False))
        if "_old_forward" in vars(self):  # accelerate keeps the method that it wrapped
            self._old_forward = type(self).forward.__get__(self)

    def forward(self, input: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        """Experts take `group_sizes`, as `grouped_gemm` does."""
        x = autocast(input)
        return self.multiply(
            x, self.bias, group_sizes, self._dtype if self._stays_float32 else x.dtype
        )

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
            infers = is_compiled and not needs_gradient and not torch.compiler.is_exporting()
            operator = operators.infer if infers else operators.linear
            return operator(x, self._data, bias, sizes, *shape, self._activations, dtype)
        # Going through PyTorch's dispatcher would take longer than a small product.
        return operators.product(x, self._weight.mT, bias, sizes, self.activations, dtype)

    def reset_parameters(self) -> None:
        raise TypeError("quantized weights cannot be initialised; quantize a new layer instead")

    def extra_repr(self) -> str:
        activations = f", activations={self.activations}" if self.activations else ""
        bias = self.bias is not None
        return f"{self.weight.shape}, format={self.weight.format}, bias={bias}{activations}"

    def __getstate__(self) -> dict[str, Any]:
        """The bytes are in a device's private layout, which must not reach a file."""
        return {
            name: x
            for name, x in super().__getstate__().items()
            if name not in ("_data", "_layout")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = self._weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and the like call."""
        probe = fn(self._data.new_empty(0, dtype=self._dtype))
        device, self._dtype = TORCH.view(probe).spec.device, probe.dtype
        if device != self._weight.device:
            self.weight = self._weight.to(device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        parts = native.parts(f"{prefix}weight", self._weight)
        destination.update({name: torch.as_tensor(part) for name, part in parts.items()})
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
            elif weight.shape != self._weight.shape:
                errors.append(f"{name} is {weight.shape}, but this layer's is {self._weight.shape}")
            else:
                self.weight = in_library(weight, TORCH, self._weight.device)
        super()._load_from_state_dict(
            {k: x for k, x in state.items() if k not in mine}, prefix, *others
        )


def _check_no_tangent(*tensors: Tensor | None) -> None:
    """PyTorch would take an operator's tangent to be zero. Nested transforms hide theirs."""
    if torch.autograd.forward_ad._current_level >= 0:
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        if any(x is not None and (has_tangent(x) or is_wrapped(x)) for x in tensors):
            raise TypeError("a quantized layer has no forward-mode gradients; dequantize it first")


def autocast(x: Tensor) -> Tensor:
    kind = "cpu" if x.is_cpu else "cuda"
    if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(kind))
    return x


@nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _dequantize_for_training(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """PEFT trains a copy of each of its `modules_to_save`, so their weights must be parameters."""
    if isinstance(layer, Linear) and name == "original_module":
        layer.become_dense(layer.dequantize())
