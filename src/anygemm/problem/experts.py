"""A layer of experts, as its planner sees it, and the checks of its operands."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anygemm.arrays import Spec, packed_strides, spec_of
from anygemm.formats import dtypes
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
    x, up, down, experts, weights, up_bias, down_bias, gate = specs
    if x.packed:
        raise TypeError("x is quantized; dequantize() it first")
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
    halves = 2 if epilogue and epilogue.is_gated and not gate else 1
    if (
        len(up.shape) != 3
        or len(down.shape) != 3
        or not up.shape[0]
        or (
            up.shape != (down.shape[0], x.shape[1], halves * down.shape[1])
            or down.shape[2] != x.shape[1]
        )
    ):
        raise ValueError(
            f"up is {up.shape} and down is {down.shape}, but for x of {x.shape} they must be "
            f"[E, H, {'2' * (halves - 1)}I] and [E, I, H]; weights held as [E, N, K] need .mT"
        )

    def product(
        b: Spec,
        bias: Spec | None,
        dtype: Any,
        epilogue: Expression | None,
        names: dict[str, str],
        second: Spec | None = None,
    ) -> Problem:
        a = spec_of(x.dtype, (1, b.shape[1]), (0, x.dtype.itemsize), device, x.library)
        sizes = spec_of(dtypes.int32, b.shape[:1], (4,), device, x.library)
        try:
            problem = describe(
                Operands(a, b, bias, None, sizes, up=second), dtype, epilogue, device
            )[0]
        except (TypeError, ValueError) as error:
            raise type(error)(f"with b as {names['b']} and c as {names['c']}: {error}") from None
        c = problem.output.c
        output = replace(problem.output, c=c and replace(c, base=names["c"]), is_scaled=False)
        return replace(problem, b=replace(problem.b, base=names["b"]), output=output)

    first = product(
        gate or up,
        up_bias,
        x.dtype,
        epilogue,
        {"b": "gate" if gate else "up", "c": "up_bias"},
        gate and up,
    )
    second = product(down, down_bias, dtypes.float32, None, {"b": "down", "c": "down_bias"})
    d = Dense("d", x.shape, packed_strides(x.shape, x.dtype.itemsize), 0, x.dtype, device != "cpu")
    return Layer(
        first,
        second,
        Dense.of(x, "x"),
        Dense.of(experts, "experts"),
        Dense.of(weights, "weights"),
        d,
    )
