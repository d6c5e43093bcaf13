"""Evaluates an epilogue's expression on kernel values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache

from anygemm.lang import Value, boolean, constant, fma, maximum, minimum, sqrt, where
from anygemm.lang import math as functions
from anygemm.lang.math import erfc, exp, log, sigmoid
from anygemm.problem.epilogue import COMPARISONS, Expression

_MAX_MULTIPLIED_POWER = 64


def evaluate(expression: Expression, x: Value, up: Value | None = None) -> Value:
    """Applies the expression to x. Truth is 1 or 0 in x's type, as in NumPy's arithmetic."""

    @cache
    def value(node: Expression) -> Value:
        if node.name == "input":
            return x
        if node.name == "up" and up is not None:
            return up
        if node.is_gated:
            return value(node.operands[0])
        if node.name == "constant":
            return constant(float.fromhex(node.operands[0]), x.type)
        if node.name == "power" and node.operands[1].name == "constant":
            return _constant_power(value(node.operands[0]), node.operands[1].operands[0])
        operands = [value(operand) for operand in node.operands]
        if not x.type.is_float and node.name in _WRAPPING:
            operands = [operand.view(x.type.unsigned) for operand in operands]
        result = _OPERATIONS[node.name](*operands)
        return result.to(x.type) if result.type.element == boolean else result.view(x.type)

    return value(expression)


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the tail.
    return x * sigmoid(fma(x * x, 0.044715, 1.0) * x * (2 * math.sqrt(2 / math.pi)))


def _constant_power(x: Value, exponent_as_hex: str) -> Value:
    exponent = float.fromhex(exponent_as_hex)
    if exponent == 0.5:
        return sqrt(x)
    if not exponent.is_integer() or abs(exponent) > _MAX_MULTIPLIED_POWER:
        return _power(x, constant(exponent, x.type))
    result = math.prod([x] * int(abs(exponent)), start=constant(1, x.type))
    return 1 / result if exponent < 0 else result


def _power(x: Value, exponent: Value) -> Value:
    size = where((exponent == 0) | (abs(x) == 1), 1, exp(exponent * log(abs(x))))
    of_negative = where(_is_whole(exponent / 2), size, where(_is_whole(exponent), -size, math.nan))
    return where(x < 0, of_negative, size)


def _is_whole(x: Value) -> Value:
    shifter = 2.0**x.type.mantissa_bits
    return (abs(x) >= shifter) | (abs(x) + shifter - shifter == abs(x))


_WRAPPING = ("add", "subtract", "multiply", "negative", "square")

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **COMPARISONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "absolute": abs,
    "square": lambda x: x * x,
    "power": _power,
    "sqrt": sqrt,
    "maximum": lambda a, b: where(a != a, a, maximum(a, b)),
    "minimum": lambda a, b: where(a != a, a, minimum(a, b)),
    "where": lambda condition, a, b: where(condition != 0, a, b),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_not": lambda a: a == 0,
    "relu": lambda x: maximum(0, x),
    "gelu": lambda x: x * 0.5 * erfc(x * -math.sqrt(0.5)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
    **{
        name: getattr(functions, name)
        for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc")
    },
}
