"""Differentiates an epilogue, and gives the derivative as another epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from operator import add
from typing import Any

from anygemm.problem.epilogue import Expression, Symbol

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


def derivative(expression: Expression, by: Expression) -> Expression:
    """Differentiates by one input. The arm that `where` drops is ignored, even if it is NaN."""

    @cache
    def slope(node: Expression) -> Symbol | None:
        if node.name in ("input", "up", "constant"):
            return _number(1) if node == by else None
        operands = [Symbol(operand, []) for operand in node.operands]
        slopes = [slope(operand) for operand in node.operands]
        if node.name == "where":
            arms = (_number(0) if arm is None else arm for arm in slopes[1:])
            return operands[0].apply("where", operands[0], *arms)
        if node.name not in _PARTIALS:  # Comparisons and logic have no slope.
            return None
        partials = _PARTIALS[node.name](Symbol(node, []), *operands)
        terms = [s * partial for s, partial in zip(slopes, partials, strict=True) if s is not None]
        return reduce(add, terms) if terms else None

    if expression.is_gated:
        return expression._replace(operands=(derivative(expression.operands[0], by),))
    found = slope(expression)
    return (_number(0) if found is None else found).expression


def _number(x: float) -> Symbol:
    return Symbol(Expression("constant", (float(x).hex(),)), [])


def _gelu(y: Symbol, x: Symbol) -> list[Any]:
    return [
        x.apply("erfc", x * -math.sqrt(0.5)) / 2 + x * (x * x / -2).exp() * (_ROOT_2_OVER_PI / 2)
    ]


def _gated(x: Symbol, inner: Symbol, inner_slope: Any) -> list[Any]:
    """Gives the derivative of x * sigmoid(inner)."""
    return [inner.sigmoid() * (1 + x * (-inner).sigmoid() * inner_slope)]


def _gelu_tanh(y: Symbol, x: Symbol) -> list[Any]:
    factor = 2 * _ROOT_2_OVER_PI
    return _gated(x, factor * x * (1 + 0.044715 * x * x), factor * (1 + 3 * 0.044715 * x * x))


def _power(y: Symbol, a: Symbol, b: Symbol) -> list[Any]:
    if b.expression.name != "constant":
        return [b * a ** (b - 1), y * a.log()]
    exponent = float.fromhex(b.expression.operands[0])
    return [exponent and exponent * a ** (exponent - 1), 0]


# Each entry gives an operation's partial derivatives, from its result y and its operands.
_PARTIALS: dict[str, Callable[..., list[Any]]] = {
    "add": lambda y, a, b: [1, 1],
    "subtract": lambda y, a, b: [1, -1],
    "multiply": lambda y, a, b: [b, a],
    "divide": lambda y, a, b: [1 / b, -y / b],
    "power": _power,
    "maximum": lambda y, a, b: [a >= b, a < b],
    "minimum": lambda y, a, b: [a <= b, a > b],
    "negative": lambda y, x: [-1],
    "absolute": lambda y, x: [(x > 0) - (x < 0)],
    "square": lambda y, x: [2 * x],
    "sqrt": lambda y, x: [0.5 / y],
    "exp": lambda y, x: [y],
    "expm1": lambda y, x: [x.exp()],
    "log": lambda y, x: [1 / x],
    "log1p": lambda y, x: [1 / (1 + x)],
    "tanh": lambda y, x: [1 - y * y],
    "sigmoid": lambda y, x: [y * (-x).sigmoid()],
    "erf": lambda y, x: [(-x * x).exp() * (2 / math.sqrt(math.pi))],
    "erfc": lambda y, x: [(-x * x).exp() * (-2 / math.sqrt(math.pi))],
    "relu": lambda y, x: [x > 0],
    "silu": lambda y, x: _gated(x, x, 1),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
