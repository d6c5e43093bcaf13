"""`gemm` and `grouped_gemm` for autograd. Gradients are products too, so they have their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anygemm import api
from anygemm.arrays import as_numpy, to_torch, view
from anygemm.problem.epilogue import INPUT, UP, Expression, traced
from anygemm.problem.experts import LayerOperands
from anygemm.tensor import QuantizedTensor
from anygemm.torch.derivative import derivative


def multiply(
    a: Any,
    b: Any,
    c: Any,
    out: Any,
    sizes: Any,
    alpha: Any,
    beta: Any,
    out_dtype: Any,
    epilogue: api.EpilogueLike,
    device: Any,
    solution: api.Solution,
) -> Any:
    if out is not None:
        raise ValueError(
            "out cannot be given when gradients are needed; leave it out, or use torch.no_grad()"
        )
    operands = {"a": a, "b": b, "c": c, "alpha": alpha, "beta": beta, "group_sizes": sizes}
    target = next(x.device for x in operands.values() if isinstance(x, Tensor) and x.requires_grad)
    # The epilogue is traced now, since its closure may change before the backward pass.
    expression = None if epilogue is None else traced(epilogue)
    options = {"out_dtype": out_dtype, "device": device, "solution": solution}
    return _Product.apply(
        *(_as_tensor(x, name, target) for name, x in operands.items()), expression, options
    )


def moe(given: LayerOperands, epilogue: Expression | None, device: Any) -> Tensor:
    """Builds the layer from calls that have gradients, and keeps the rows that they need."""
    target = next(x.device for x in given if isinstance(x, Tensor) and x.requires_grad)
    x, up, down, experts, weights, up_bias, down_bias, gate = (
        _as_tensor(y, name, target) for name, y in given._asdict().items()
    )
    count, (tokens, top_k) = len(up), experts.shape
    is_used = ((experts >= 0) & (experts < count)).to(target)
    numbers, order = torch.where(is_used, experts.to(target), count).flatten().sort(stable=True)
    sizes = torch.searchsorted(numbers, torch.arange(count + 1, device=target)).diff()
    rows, wide = x[order // max(top_k, 1)], torch.promote_types(x.dtype, torch.float32)
    options = {"epilogue": epilogue, "out_dtype": x.dtype, "device": device}
    if gate is None:
        hidden = api.grouped_gemm(rows, up, sizes, up_bias, **options)
    else:
        biases = (
            (None, None)
            if up_bias is None
            else up_bias.expand(count, 2 * up.shape[-1]).chunk(2, -1)
        )
        halves = [
            api.grouped_gemm(rows, b, sizes, c, out_dtype=wide, device=device)
            for b, c in zip((gate, up), biases, strict=True)
        ]
        whole = torch.cat(halves, -1)
        # With K = 0, a product is its epilogue of C.
        hidden = api.gemm(
            whole[:, :0].detach(), whole.new_empty(0, whole.shape[1]), whole, **options
        )
    results = api.grouped_gemm(hidden, down, sizes, down_bias, out_dtype=wide, device=device)
    by_token = results[order.argsort()].view(tokens, top_k, x.shape[1])
    return (by_token * torch.where(is_used, weights.to(wide), 0)[..., None]).sum(1).to(x.dtype)


def group_of_each_row(sizes: Tensor, rows: int) -> Tensor:
    """Gives each row's group index. Rows past the last group get `len(sizes)`."""
    return torch.bucketize(torch.arange(rows, device=sizes.device), sizes.cumsum(0), right=True)


def sum_by_group(x: Tensor, sizes: Tensor) -> Tensor:
    groups = group_of_each_row(sizes.to(x.device), len(x))
    return x.new_zeros(len(sizes) + 1, x.shape[1]).index_add(0, groups, x)[:-1]


def _as_tensor(x: Any, name: str, device: torch.device) -> Any:
    if x is None or isinstance(x, Tensor | QuantizedTensor | int | float | complex):
        return x
    held = view(x, name)
    if held.spec.device != "cpu":
        raise TypeError(f"{name} must be a PyTorch tensor, since gradients are needed")
    return to_torch(np.array(as_numpy(held)), str(device))


def _product(a: Any, b: Any, c: Any, sizes: Any, **options: Any) -> Any:
    if sizes is None:
        return api.gemm(a, b, c, **options)
    return api.grouped_gemm(a, b, sizes, c, **options)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *operands, ctx.epilogue, ctx.options = given
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in operands))
        ctx.others = [None if isinstance(x, Tensor) else x for x in operands]
        a, b, c, alpha, beta, sizes = operands
        d = _product(a, b, c, sizes, alpha=alpha, beta=beta, epilogue=ctx.epilogue, **ctx.options)
        return d if isinstance(d, Tensor) else to_torch(d)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        operands = [
            x if saved is None else saved
            for saved, x in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        a, b, c, alpha, beta, sizes = operands
        wide = gradient.dtype if gradient.element_size() >= 4 else torch.float32
        device = ctx.options["device"]

        def product(a: Any, b: Any, c: Any = None, sizes: Any = None, **options: Any) -> Any:
            d = _product(a, b, c, sizes, out_dtype=wide, device=device, **options)
            return d if isinstance(d, Tensor) else to_torch(d)

        if ctx.epilogue:
            inputs = (INPUT, UP) if ctx.epilogue.is_gated else (INPUT,)
            slopes = (derivative(ctx.epilogue, by) for by in inputs)
            halves = [
                gradient.to(wide) * product(a, b, c, sizes, alpha=alpha, beta=beta, epilogue=x)
                for x in slopes
            ]
            gradient = torch.cat(halves, -1) if ctx.epilogue.is_gated else halves[0]
        # Restore the axes that 1-D operands dropped, so that the gradient is a matrix.
        full = gradient.unsqueeze(-1) if b.ndim == 1 else gradient
        full = full.unsqueeze(-2) if a.ndim == 1 else full
        scale = alpha.conj() if isinstance(alpha, Tensor) else alpha.conjugate()

        def grad_a() -> Tensor:
            return product(full, _adjoint(_as_matrix(b, -1)), sizes=sizes, alpha=scale)

        def grad_b() -> Tensor:
            if sizes is None:
                rows, incoming = _as_matrix(a, -2), full
                if b.ndim <= 2 and isinstance(rows, Tensor):
                    rows, incoming = rows.flatten(0, -2), full.flatten(0, -2)
                found = product(_adjoint(rows), incoming, alpha=scale)
                return found.squeeze(-1) if b.ndim == 1 else found
            counts = sizes.tolist()
            counts.append(len(a) - sum(counts))
            groups = zip(_dense(a, full).split(counts)[:-1], full.split(counts), strict=False)
            return torch.stack([product(x.mH, dy, alpha=scale) for x, dy in groups])

        def grad_beta_c() -> Tensor:
            return gradient.to(wide) if sizes is None else sum_by_group(gradient.to(wide), sizes)

        def grad_c() -> Tensor:
            factor = beta.conj().reshape(()) if isinstance(beta, Tensor) else beta.conjugate()
            return grad_beta_c() * factor

        rules: tuple[Callable[[], Tensor | None], ...] = (
            grad_a,
            grad_b,
            grad_c,
            lambda: (gradient * product(a, b, sizes=sizes).conj()).sum(),
            lambda: None if c is None else (grad_beta_c() * c.conj().to(wide)).sum(),
        )
        found = zip(rules, operands, ctx.needs_input_grad, strict=False)
        gradients = (_shaped_as(rule(), x) if is_needed else None for rule, x, is_needed in found)
        return (*gradients, None, None, None)


def _dense(x: Any, like: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        return x
    values = x.dequantize("float64" if like.dtype == torch.float64 else "float32")
    return _as_tensor(values, "a", like.device)


def _as_matrix(x: Any, axis: int) -> Any:
    if x.ndim > 1:
        return x
    values = x if isinstance(x, Tensor) else x.dequantize("float64")
    return values[:, None] if axis == -1 else values[None]


def _adjoint(x: Any) -> Any:
    return x.mH if isinstance(x, Tensor) else x.mT


def _shaped_as(gradient: Tensor | None, x: Tensor) -> Tensor | None:
    if gradient is None:
        return None
    summed = gradient.sum_to_size(x.shape) if gradient.ndim else gradient.reshape(x.shape)
    return (summed if x.is_complex() else summed.real).to(x.device, x.dtype)
