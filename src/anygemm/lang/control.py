"""Loops, conditions and variables. Python's own `for` and `if` run while tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anygemm.lang.trace import Kernel, Op, current
from anygemm.lang.types import Type, boolean
from anygemm.lang.values import Index, Value, ValueLike, as_value, emit, unify


class Variable:
    """A mutable cell, which is the only way for a value to leave a loop or a condition."""

    def __init__(self, initial: ValueLike, type: Type | None = None) -> None:
        first = as_value(initial, type)
        self.type = first.type
        self._cell = emit("variable", first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return emit("read", self.type, self._cell)

    @value.setter
    def value(self, new: ValueLike) -> None:
        new = as_value(new, self.type)
        if new.type != self.type:
            raise TypeError(f"cannot put {new.type} in a variable of {self.type}")
        current().record("write", (), (self._cell.register, new.register))


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Loops like `for i in range(start, stop, step)`, with a positive step, never unrolled."""
    bounds = unify(start, stop, step)
    body: list[Op] = []
    registers = tuple(bound.register for bound in bounds)
    (counter,) = current().record("loop", (bounds[0].type,), registers, bodies=(body,))
    with current().inside(body, counter):
        yield Value(counter)


@contextmanager
def repeat_while(condition: Variable) -> Iterator[None]:
    body: list[Op] = []
    current().record("while", (), (_checked(condition._cell).register,), bodies=(body,))
    with current().inside(body):
        yield


@contextmanager
def when(condition: Value) -> Iterator[None]:
    bodies: tuple[list[Op], list[Op]] = ([], [])
    current().record("when", (), (_checked(condition).register,), bodies=bodies)
    with current().inside(bodies[0]):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    """Opens the else branch of the `when` that just ended."""
    last = current().last
    if last is None or last.name != "when" or last.bodies[1]:
        raise SyntaxError("otherwise() must directly follow a when()")
    with current().inside(last.bodies[1]):
        yield


def only_if(kernel: Kernel, condition: Callable[[], Value]) -> Kernel:
    """Puts the whole of a finished kernel under a condition."""
    body = kernel.body[:]
    kernel.body.clear()
    with kernel, when(condition()):
        kernel.extend(body)
    return kernel


def _checked(condition: Value) -> Value:
    if not isinstance(condition, Value) or condition.type != boolean:
        raise TypeError(f"a condition must be a boolean scalar, not {condition!r}")
    return condition
