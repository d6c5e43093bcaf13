"""Finds the epilogue that can replace the work between a module's projections."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from anygemm.problem.epilogue import INPUT, UP, Expression
from anygemm.torch import operators
from anygemm.torch.tracing import Facts, Joined, Spy, Value, traceable


@dataclass(frozen=True)
class Gate:
    epilogue: str
    """The expression as text, which an operator can take."""
    facts: Facts
    is_interleaved: bool = False
    ups: tuple[str, ...] = ()
    """In an MLP, the projections that feed the epilogue: gate and up, or one that has both."""
    down: str = ""
    forward: Any = None
    """The function of the MLP's own class that was traced."""


def of_experts(gating: nn.Module) -> Gate | None:
    """Traces what transformers' experts do to their first projection's result."""
    facts, joined = Facts(type(gating)), Joined()
    spy = Spy(gating, facts)
    # A model's code may raise anything when it meets a stand-in.
    with suppress(Exception):
        if not spy.has_gate:
            return Gate(operators.epilogue_as_text(spy.act_fn(Value(INPUT)).expression), facts)
        epilogue, (cut,) = _gated(spy._apply_gate(joined)), joined.cuts
        return Gate(epilogue, facts, cut == "turns")
    return None


def of_mlp(module: nn.Module, forward: Any, projections: Sequence[str]) -> Gate | None:
    """Traces a `forward` that must be `down(f(gate(x), up(x)))`, and nothing else."""
    facts, joined, x, result = Facts(type(module)), Joined(), object(), object()
    calls: list[tuple[str, Any]] = []

    def project(name: str, given: Any) -> Any:
        calls.append((name, given))
        if given is not x:
            return result
        return joined if len(projections) == 2 else Value(INPUT if len(calls) == 1 else UP)

    spy = Spy(module, facts, **{name: partial(project, name) for name in projections})
    with suppress(Exception):
        found = traceable(forward)(spy, x)
        if found is result and sorted(name for name, _ in calls) == sorted(projections):
            *ups, (down, hidden) = calls
            if all(given is x for _, given in ups) and "turns" not in joined.cuts:
                names = tuple(name for name, _ in ups)
                return Gate(_gated(hidden), facts, ups=names, down=down, forward=forward)
    return None


def _gated(value: Value) -> str:
    return operators.epilogue_as_text(Expression("gated", (value.expression,)))
