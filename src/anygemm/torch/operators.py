"""Each layer's work as a PyTorch operator, which `torch.compile` can keep in its graph.

An operator takes only tensors and plain values. So the weights go in as their bytes, in the
device's private layout, with a text that describes them.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from anygemm import api, layers
from anygemm.arrays import TORCH, View, as_numpy, view
from anygemm.calls import Options
from anygemm.dispatch import open_device
from anygemm.formats import Format
from anygemm.formats.format import as_json, from_json
from anygemm.problem.epilogue import Expression
from anygemm.problem.operand import Packed
from anygemm.tensor import QuantizedTensor, in_library, quantize
from anygemm.torch.gradients import sum_by_group

_PLAIN = Options()
_library = torch.library.Library("anygemm", "FRAGMENT")


def is_exporting() -> bool:
    """PyTorch 2.11's compiler takes its own call of this name to be true whenever it traces."""
    return torch.compiler._is_exporting_flag  # type: ignore[no-any-return]


def format_as_text(format: Format) -> str:
    return json.dumps(as_json(format))


@lru_cache(maxsize=256)
def format_from_text(text: str) -> Format:
    return from_json(json.loads(text))


def epilogue_as_text(epilogue: Expression) -> str:
    return json.dumps(epilogue)


@lru_cache(maxsize=256)
def options_with(epilogue: str) -> Options:
    def parsed(name: str, operands: list[Any]) -> Expression:
        return Expression(name, tuple(x if name == "constant" else parsed(*x) for x in operands))

    return Options(epilogue=parsed(*json.loads(epilogue)))


def in_torch(weight: QuantizedTensor) -> tuple[QuantizedTensor, Tensor]:
    """The same weights over bytes of their own that PyTorch holds, and those bytes."""
    buffer, matrices = weight._view.owner, weight._matrices
    is_whole = matrices.stored == _compact(matrices.stored) and buffer.spec.shape == (
        matrices.nbytes,
    )
    if is_whole and isinstance(buffer.owner, Tensor):
        return in_library(weight, TORCH, weight.device), buffer.owner
    if is_whole and weight.device == "cpu":
        data = torch.from_numpy(as_numpy(buffer))
        return QuantizedTensor(matrices, TORCH.view(data), TORCH, weight.ndim), data
    if not TORCH.reaches(weight.device):
        raise ValueError(
            f"weight is on {weight.device}, which PyTorch cannot use; move it with .to()"
        )
    return in_torch(_laid_out_anew(in_library(weight, TORCH, weight.device)))


def product(
    x: Tensor,
    weight: QuantizedTensor,
    bias: Tensor | None,
    sizes: Tensor | None,
    activations: str,
    dtype: torch.dtype,
) -> Tensor:
    """Multiplies by a weight that is [K, N] or [E, K, N], after quantizing x if that is asked."""
    keeps_type = not activations and dtype == x.dtype
    if keeps_type and sizes is None:
        c = None if bias is None else view(bias, "bias")
        return api.direct(view(x, "input"), weight._view, c, _PLAIN)
    if activations and x.ndim > 2:
        flat = product(x.flatten(0, -2), weight, bias, sizes, activations, dtype)
        return flat.unflatten(0, x.shape[:-1])
    rows = quantize(x, format_from_text(activations)) if activations else x
    out_dtype = None if keeps_type else dtype
    if sizes is None:
        return api.gemm(rows, weight, bias, out_dtype=out_dtype)
    return api.grouped_gemm(rows, weight, sizes, bias, out_dtype=out_dtype)


def gated_product(
    x: Tensor,
    weight: QuantizedTensor,
    up: QuantizedTensor | None,
    bias: Tensor | None,
    epilogue: str,
) -> Tensor:
    """Takes [N, K] weights. Without `up`, that is the second half of `weight`."""
    c = None if bias is None else view(bias, "bias")
    second = None if up is None else up.mT._view
    return api.direct(view(x, "input"), weight.mT._view, c, options_with(epilogue), second)


def mixture(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    projections: list[QuantizedTensor],
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    epilogue: str,
) -> Tensor:
    """Takes [E, N, K] weights, the down projection last."""
    *ups, down = [weight.mT for weight in projections]
    if experts.is_cpu:
        # transformers gives another rank's experts the number E. A GPU already leaves those out.
        experts = experts.masked_fill(experts == len(down), -1)
    up, expression = ups[0] if len(ups) == 1 else tuple(ups), options_with(epilogue).epilogue
    return layers.moe(
        x, up, down, experts, weights, up_bias=up_bias, down_bias=down_bias, epilogue=expression
    )


def look_up(table: QuantizedTensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    # `take` would count such a row from the end, and so hide a label of -100 among the tokens.
    if rows.is_cpu and rows.numel() and rows.min() < 0:
        raise IndexError(f"index {int(rows.min())} is outside an embedding of {len(table)}")
    return table.take(rows, dtype)


def _linear(
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    sizes: Tensor | None,
    layout: str,
    outputs: int,
    backwards: bool,
    activations: str,
    dtype: torch.dtype,
) -> Tensor:
    weight = _weight_in(data, layout)
    with _without_gradients():
        return product(x, weight if backwards else weight.mT, bias, sizes, activations, dtype)


def _gated(
    x: Tensor,
    data: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    layout: str,
    epilogue: str,
    outputs: int,
) -> Tensor:
    second = None if up is None else _weight_in(up, layout)
    return gated_product(x, _weight_in(data, layout), second, bias, epilogue)


def _moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    ups: list[Tensor],
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    up_layout: str,
    down_layout: str,
    epilogue: str,
) -> Tensor:
    """A projection with no layout is dense."""
    given = [*((up, up_layout) for up in ups), (down, down_layout)]
    projections = [_weight_in(data, layout) if layout else data for data, layout in given]
    with _without_gradients():
        return mixture(x, experts, weights, projections, up_bias, down_bias, epilogue)


def _take(rows: Tensor, data: Tensor, layout: str, width: int, dtype: torch.dtype) -> Tensor:
    return look_up(_weight_in(data, layout), rows, dtype)


def _without_gradients() -> Any:
    """Entering `no_grad` takes microseconds, and inference is in it already."""
    return torch.no_grad() if torch.is_grad_enabled() else nullcontext()


def _weight_in(data: Tensor, layout: str) -> QuantizedTensor:
    pointer, size = data.data_ptr(), data.untyped_storage().nbytes() and data.numel()
    # On the CPU, plans depend on the header, and other weights may come to lie at this address.
    header = ctypes.string_at(pointer, 8) if data.is_cpu and size >= 8 else None
    return _weight_at(layout, pointer, data.device, size, header)


def describe(weight: QuantizedTensor) -> str:
    kind, stored = weight.device.partition(":")[0], weight._matrices.stored
    return json.dumps(
        [format_as_text(weight.format), stored.shape, weight.axis, kind, stored.layout.revision]
    )


def from_description(text: str, buffer: View) -> QuantizedTensor:
    """The inverse of `describe`, given the bytes."""
    format, shape, axis, kind, *rest = json.loads(text)
    device, revision = buffer.spec.device, rest[0] if rest else 1
    layout = open_device(device)[0].layout(format_from_text(format))
    matrices = Packed.new(layout, tuple(shape), "packed")
    if not device.startswith(kind) or buffer.spec.shape != (matrices.nbytes,):
        raise ValueError(f"these weights were laid out for {kind}; move their module with .to()")
    if revision > layout.revision:
        raise ValueError("these weights were laid out by a newer anygemm; upgrade it")
    if revision < layout.revision:
        raise ValueError(
            "these FP4 weights are in a layout from before anygemm's first release; "
            "export the program again from its model"
        )
    return QuantizedTensor(
        matrices if axis == -1 else matrices.mT, buffer, buffer.spec.library, len(shape)
    )


@lru_cache(maxsize=4096)
def _weight_at(text: str, pointer: int, device: Any, size: int, header: Any) -> QuantizedTensor:
    """Gives a tensor that does not own its bytes, so that this cache keeps no weights alive."""
    spec = replace(TORCH.view(torch.empty(0, dtype=torch.uint8, device=device)).spec, shape=(size,))
    return from_description(text, View(spec, pointer, None))


def _laid_out_anew(weight: QuantizedTensor) -> QuantizedTensor:
    planes = weight.planes()
    return QuantizedTensor.from_codes(
        weight.codes(), format=weight.format, axis=weight.axis, **planes
    )


def _compact(stored: Packed) -> Packed:
    return replace(Packed.new(stored.layout, stored.shape, "packed"), exponents=stored.exponents)


def _fake(x: Tensor, *others: Any) -> Tensor:
    *_, outputs, _, _, dtype = others
    return x.new_empty((*x.shape[:-1], outputs), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, bias, sizes, ctx.layout, _, ctx.backwards, _, _ = inputs
    ctx.save_for_backward(data, sizes)
    ctx.inputs, ctx.dtypes = x.shape[-1], (x.dtype, None if bias is None else bias.dtype)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Rounding the activations counts as having slope 1."""
    (data, sizes), of_x, of_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = linear(
            gradient,
            data,
            None,
            sizes,
            ctx.layout,
            ctx.inputs,
            not ctx.backwards,
            "",
            ctx.dtypes[0],
        )
    if ctx.needs_input_grad[2]:
        rows = torch.atleast_2d(gradient).flatten(0, -2)
        rows = rows.to(torch.promote_types(gradient.dtype, torch.float32))
        of_bias = (rows.sum(0) if sizes is None else sum_by_group(rows, sizes)).to(ctx.dtypes[1])
    return of_x, None, of_bias, *[None] * 6


def _fake_gated(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], others[-1]))


def _fake_take(rows: Tensor, data: Tensor, layout: str, width: int, dtype: torch.dtype) -> Tensor:
    return data.new_empty((*rows.shape, width), dtype=dtype)


def _for_inference(name: str, function: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    """Makes an operator without Python's autograd wrapper, which outlasts a small product."""
    _library.define(name + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anygemm::{name}", fake, lib=_library)
    return getattr(torch.ops.anygemm, name).default


linear = torch.library.custom_op("anygemm::linear", _linear, mutates_args=())
linear.register_fake(_fake)
linear.register_autograd(_backward, setup_context=_remember)
infer = _for_inference("infer", _linear, _fake)
gated = _for_inference("gated", _gated, _fake_gated)
moe = _for_inference("moe", _moe, lambda x, *_: x.new_empty(x.shape))
take = _for_inference("take", _take, _fake_take)
