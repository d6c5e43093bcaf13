"""An epilogue as a tree of operations, recorded by calling a Python function."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from numbers import Real
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays import records_gradients, view


class Expression(NamedTuple):
    name: str
    """The node's kind: "input", "up", "constant", "gated", or an operation as NumPy names it."""
    operands: tuple[Any, ...] = ()

    @property
    def is_gated(self) -> bool:
        """Whether this is the root of a function of two values: the gate, "input", and "up"."""
        return self.name == "gated"

    def walk(self) -> Iterator[Expression]:
        yield self
        if self.name != "constant":
            for operand in self.operands:
                yield from operand.walk()


INPUT, UP = Expression("input"), Expression("up")
NAMED = ("relu", "gelu", "gelu_tanh", "silu")
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
"""Each is that function of the gate, times up."""
_NOT_CALLS = ("input", "up", "constant", "gated")

COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
EXACT_ON_INTEGERS = (
    *COMPARISONS,
    *_NOT_CALLS,
    *("add", "subtract", "multiply", "negative", "absolute", "square"),
    *("maximum", "minimum", "where", "relu", "logical_and", "logical_or", "logical_not"),
)
OPERATIONS = (
    *EXACT_ON_INTEGERS,
    *NAMED,
    *("divide", "power", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "erfc"),
)
_OTHER_NAMES = {"abs": "absolute", "fabs": "absolute", "neg": "negative", "expit": "sigmoid"}
_MAX_BRANCHES = 8
_BY_NAME = {name: Expression(name, (INPUT,)) for name in NAMED}
_BY_NAME |= {
    name: Expression("gated", (Expression("multiply", (_BY_NAME[of_gate], UP)),))
    for name, of_gate in GATED.items()
}


def traced(epilogue: str | Callable[..., Any] | Expression) -> Expression:
    """Gives an epilogue's tree. A function is traced anew each time: its closure may change."""
    if isinstance(epilogue, Expression):
        return epilogue
    if callable(epilogue):
        if _takes_two(epilogue):
            return Expression("gated", (_explore(epilogue, (INPUT, UP), ()),))
        return _explore(epilogue, (INPUT,), ())
    if not isinstance(epilogue, str) or epilogue not in _BY_NAME:
        raise ValueError(f"epilogue must be a function or one of {(*_BY_NAME,)}, not {epilogue!r}")
    return _BY_NAME[epilogue]


def _takes_two(function: Callable[..., Any]) -> bool:
    if isinstance(function, np.ufunc):
        return function.nin == 2
    if isinstance(function, FunctionType) and not vars(function):  # `inspect` outlasts a product.
        return function.__code__.co_argcount - len(function.__defaults__ or ()) == 2
    try:
        # A PyTorch module takes what its `forward` does.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # Some built-in functions do not say.
        return False
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) == 2


class _Undecided(BaseException):
    """Signals that the function branched on its value, so it must be run once for each branch."""


def _explore(
    function: Callable[..., Any], inputs: tuple[Expression, ...], decisions: tuple[bool, ...]
) -> Expression:
    if len(decisions) > _MAX_BRANCHES:
        raise ValueError(f"epilogue branches more than {_MAX_BRANCHES} deep; it may not loop on x")
    try:
        left = list(decisions)
        return _expression(function(*(Symbol(x, left) for x in inputs)))
    except _Undecided as branch:
        arms = (_explore(function, inputs, (*decisions, way)) for way in (True, False))
        return Expression("where", (branch.args[0], *arms))


def _expression(x: Any) -> Expression:
    if isinstance(x, Symbol):
        return x.expression
    is_array = getattr(x, "shape", None) == ()
    if is_array and view(x, "a number in the epilogue").spec.needs_gradient and records_gradients():
        raise TypeError(
            "epilogue uses a tensor that needs a gradient, but would hold it as a constant; "
            "pass it as alpha, beta or c, or apply it to the result"
        )
    if is_array or isinstance(x, Real):
        # The number is kept as text, so that -0.0 and NaN compare properly in cache keys.
        return Expression("constant", (float(x).hex(),))
    raise TypeError(f"epilogue may use only its values and real numbers, not {type(x).__name__}")


def _method(name: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.apply(name, self, *others)


def _reflected(name: str) -> Callable[[Symbol, Any], Symbol]:
    return lambda self, other: self.apply(name, other, self)


class Symbol:
    """The stand-in that an epilogue is traced on. It records operators, `if` and NumPy calls."""

    def __init__(self, expression: Expression, decisions: list[bool]) -> None:
        self.expression = expression
        self._decisions = decisions

    def apply(self, name: str, *operands: Any) -> Symbol:
        if name in ("clip", "clamp"):
            return operands[0].clip(*operands[1:])  # type: ignore[no-any-return]
        name = _OTHER_NAMES.get(name, name)
        if name not in OPERATIONS:
            known = ", ".join(sorted(set(OPERATIONS) - {*_NOT_CALLS}))
            raise TypeError(f"epilogue calls {name}, which kernels lack; they have {known}")
        return Symbol(Expression(name, tuple(map(_expression, operands))), self._decisions)

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __neg__, __abs__ = _method("negative"), _method("absolute")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _method("logical_and"), _method("logical_or")
    __invert__ = _method("logical_not")
    abs, exp, log, sqrt = map(_method, ("absolute", "exp", "log", "sqrt"))
    tanh, sigmoid, relu, erf = map(_method, ("tanh", "sigmoid", "relu", "erf"))

    def clip(self, min: Any = None, max: Any = None) -> Symbol:
        raised = self if min is None else self.apply("maximum", self, min)
        return raised if max is None else self.apply("minimum", raised, max)

    clamp = clip

    def __bool__(self) -> bool:
        if not self._decisions:
            raise _Undecided(self.expression)
        return self._decisions.pop(0)

    def __float__(self) -> float:
        raise TypeError("epilogue needs a float from its value; use numpy.exp for math.exp, etc.")

    def __array_ufunc__(self, function: Any, method: str, *operands: Any) -> Symbol:
        return self.apply(function.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Symbol:
        if function.__name__ == "clip":
            named = {name.removeprefix("a_"): limit for name, limit in options.items()}
            return self.clip(*operands[1:], **named)
        return self.apply(function.__name__, *operands)
