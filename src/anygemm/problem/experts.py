"""A layer of experts, as its planner sees it, and the checks of its operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.arrays import Spec, packed_strides, spec_of
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.describe import SIZE_TYPES, Operands, check_extents, check_type, describe
from anygemm.problem.epilogue import Expression
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Dense


class LayerOperands(NamedTuple):
    """Something about each operand of `moe`, such as its spec or its view, or None."""

    x: Any
    up: Any
    down: Any
    experts: Any
    weights: Any
    up_bias: Any = None
    down_bias: Any = None
    gate: Any = None
    """The gate's weights, if they are apart from `up`."""


@dataclass(frozen=True)
class Layer:
    """Its products are described for one row, which a planner stretches to those of its parts."""

    up: Problem
    down: Problem
    x: Dense
    experts: Dense
    weights: Dense
    d: Dense

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def top_k(self) -> int:
        return self.experts.shape[1]

    def part(self, start: int, stop: int) -> Layer:
        x, experts, weights, d = (
            y.rows(start, stop) for y in (self.x, self.experts, self.weights, self.d)
        )
        return replace(self, x=x, experts=experts, weights=weights, d=d)


def describe_layer(specs: LayerOperands, epilogue: Expression | None, device: str) -> Layer:
    x, is_gated = specs.x, epilogue is not None and epilogue.is_gated
    _check_routing(x, specs.experts, specs.weights)
    if specs.gate and not is_gated:
        raise ValueError("up is a pair, so epilogue must take two values")
    _check_shapes(x, specs.up, specs.down, has_both=is_gated and not specs.gate)

    def product(b: str, c: str, dtype: DType, epilogue: Expression | None = None) -> Problem:
        """`b` and `c` name the operands that take those places."""
        weights, second = getattr(specs, b), specs.up if b == "gate" else None
        row = spec_of(x.dtype, (1, weights.shape[1]), (0, x.dtype.itemsize), device, x.library)
        sizes = spec_of(dtypes.int32, weights.shape[:1], (4,), device, x.library)
        operands = Operands(row, weights, getattr(specs, c), None, sizes, up=second)
        try:
            problem, _ = describe(operands, dtype, epilogue, device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"with b as {b} and c as {c}: {error}") from None
        bias = problem.output.c
        output = replace(problem.output, c=bias and replace(bias, base=c), is_scaled=False)
        return replace(problem, b=replace(problem.b, base=b), output=output)

    up = product("gate" if specs.gate else "up", "up_bias", x.dtype, epilogue)
    down = product("down", "down_bias", dtypes.float32)
    d = Dense("d", x.shape, packed_strides(x.shape, x.dtype.itemsize), 0, x.dtype, device != "cpu")
    by_token = {name: Dense.of(getattr(specs, name), name) for name in ("x", "experts", "weights")}
    return Layer(up, down, d=d, **by_token)


def _check_routing(x: Spec, experts: Spec, weights: Spec) -> None:
    check_type(x.dtype, dtypes.FLOATS, "x")
    if len(x.shape) != 2:
        raise ValueError(f"x is {x.shape}, but must be [T, H]; flatten its leading axes")
    if len(experts.shape) != 2 or experts.shape[0] != x.shape[0] or weights.shape != experts.shape:
        raise ValueError(
            f"experts is {experts.shape} and weights is {weights.shape}; both must be [T, k], "
            f"and x is {x.shape}"
        )
    check_type(experts.dtype, SIZE_TYPES, "experts")
    check_type(weights.dtype, dtypes.FLOATS, "weights")
    check_extents((*x.shape, int(experts.shape[0]) * experts.shape[1]), "x by experts")


def _check_shapes(x: Spec, up: Spec, down: Spec, has_both: bool) -> None:
    count, inner = down.shape[:2] if len(down.shape) == 3 else (0, 0)
    wanted = (count, x.shape[1], inner * (1 + has_both)), (count, inner, x.shape[1])
    if not count or (up.shape, down.shape) != wanted:
        raise ValueError(
            f"up is {up.shape} and down is {down.shape}, but for x of {x.shape} they must be "
            f"[E, H, {'2I' if has_both else 'I'}] and [E, I, H]; weights held as [E, N, K] need .mT"
        )
