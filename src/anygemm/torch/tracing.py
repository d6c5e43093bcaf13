"""Learns what a module computes between two projections, by running its code on stand-ins.

Anything that a stand-in cannot follow stops the trace, and the module then stays as it is. What the
code read from the module is noted, so that a later change to it can be seen.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn
from torch.nn.modules import module as torch_module

from anygemm.problem.epilogue import COMPARISONS, INPUT, UP, Expression, Symbol

_CONSTANTS = (type(None), bool, int, float, str)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, partial)
_OPERATIONS = {"mul": "multiply", "sub": "subtract", "div": "divide", "pow": "power"}
_TRUTHS = (*COMPARISONS, "logical_and", "logical_or", "logical_not")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_INQUIRIES = {"isinstance", "type", "__class__", "is_tensor", "hasattr", "getattr"}
"""A stand-in would answer these for itself, and the code would go on down the wrong branch."""


class Value(Symbol):
    """A tensor between the projections. It records what is done to each of its elements."""

    def __init__(self, expression: Expression) -> None:
        super().__init__(expression, [])

    def apply(self, name: str, *operands: Any) -> Value:
        if not all(isinstance(x, (Value, *_CONSTANTS)) for x in operands):
            _refuse()
        truths = [isinstance(x, Value) and x.expression.name in _TRUTHS for x in operands]
        if all(truths) and name not in _TRUTHS:  # PyTorch's arithmetic on booleans is logic.
            _refuse()
        return Value(super().apply(name, *operands).expression)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any, options: Any = None
    ) -> Symbol:
        name, options, first = function.__name__, dict(options or {}), arguments[0]
        if name in ("clamp", "clip"):
            return first.clip(*arguments[1:], **options)  # type: ignore[no-any-return]
        if name == "gelu":
            name = _GELUS[options.pop("approximate", "none")]
        if options.pop("inplace", False) or options or (name == "where" and len(arguments) < 3):
            _refuse()
        return Value(INPUT).apply(_OPERATIONS.get(name, name), *arguments)

    def __bool__(self, *_: Any) -> NoReturn:
        _refuse()

    # A change in place would also reach whatever else names the tensor.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __bool__


class Joined:
    """The result of one projection that has both the gate and up, which must now be parted."""

    def __init__(self) -> None:
        self.cuts: set[str] = set()

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Value, Value]:
        if (chunks, dim) != (2, -1):
            _refuse()
        self.cuts.add("halves")
        return Value(INPUT), Value(UP)

    def __getitem__(self, index: Any) -> Value:
        dots, pick = index
        if dots is not ... or pick.start not in (None, 0, 1) or (pick.stop, pick.step) != (None, 2):
            _refuse()
        self.cuts.add("turns")
        return Value(UP if pick.start else INPUT)


@dataclass
class Facts:
    """What a trace read from a module, and so what must still be true for its result to hold."""

    kind: Any
    is_called: bool = False
    """Whether the trace called it, which would have run its hooks."""
    constants: dict[str, Any] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Any] = field(default_factory=dict)
    children: dict[str, Facts] = field(default_factory=dict)

    def hold_for(self, module: Any) -> bool:
        """It runs at every call, and `torch.compile` turns it into guards."""
        if type(module) is not self.kind:
            return False
        if self.is_called and is_watched(module):
            return False
        for name, constant in self.constants.items():
            found = getattr(module, name, ...)
            if not isinstance(found, _CONSTANTS) or found != constant:
                return False
        for name, function in self.functions.items():
            if getattr(module, name, None) is not function:
                return False
        for name, method in self.methods.items():
            if name in module.__dict__ or getattr(self.kind, name) is not method:
                return False
        for name, facts in self.children.items():
            if not facts.hold_for(module._modules.get(name)):
                return False
        return True


class Spy:
    """Stands for a module as the `self` of its methods. `given` stand for some of its children."""

    def __init__(self, module: nn.Module, facts: Facts, **given: Callable[..., Any]) -> None:
        vars(self).update(given, _spied=(module, facts))

    def __getattr__(self, name: str) -> Any:
        module, facts = self._spied
        found = getattr(module, name)
        if isinstance(found, nn.Module):
            return Spy(found, facts.children.setdefault(name, Facts(type(found))))
        if isinstance(found, MethodType) and found.__self__ is module:
            facts.methods[name] = found.__func__
            return partial(traceable(found.__func__), self)
        if not isinstance(found, _CONSTANTS + _FUNCTIONS):
            _refuse()
        (facts.constants if isinstance(found, _CONSTANTS) else facts.functions)[name] = found
        return traceable(found)

    def __setattr__(self, *_: Any) -> NoReturn:
        _refuse()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._spied[1].is_called = True
        return self.forward(*arguments, **options)


def traceable(function: Any) -> Any:
    """Refuses code that asks what its operands are, itself or through its module's helpers."""
    waiting, seen = [function], set()
    while waiting:
        found = waiting.pop()
        found = inspect.unwrap(found.func if isinstance(found, partial) else found)
        if isinstance(found, FunctionType) and found not in seen:
            seen.add(found)
            names = set(_names_in(found.__code__))
            if names & _INQUIRIES:
                _refuse()
            helpers = (x for x in map(found.__globals__.get, names) if isinstance(x, FunctionType))
            waiting += [x for x in helpers if x.__module__ == found.__module__]
    return function


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def is_watched(module: nn.Module) -> bool:
    """Whether calling this module would run a hook, or a `forward` that is not its class's."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _refuse() -> NoReturn:
    raise TypeError("an epilogue cannot do this")
