"""The public call for a whole layer of experts."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from anygemm.api import EpilogueLike
from anygemm.arrays import View, as_numpy, records_gradients, view
from anygemm.backends import experts as planner
from anygemm.caching import cached_property
from anygemm.calls import device_of
from anygemm.dispatch import DeviceContext, context_for
from anygemm.formats import dtypes
from anygemm.problem.dynamic import Dynamic, bucket_bound
from anygemm.problem.epilogue import Expression, traced
from anygemm.problem.experts import LayerOperands, describe_layer
from anygemm.problem.operand import as_rows, with_rows
from anygemm.runtime.arguments import Bindings
from anygemm.runtime.compile import plan_cache
from anygemm.runtime.plan import Plan
from anygemm.tensor import QuantizedTensor


def moe(
    x: Any,
    up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    *,
    up_bias: Any = None,
    down_bias: Any = None,
    epilogue: EpilogueLike = "swiglu",
    device: Any = None,
) -> Any:
    """A mixture of experts. Token t gives the sum over j, with e = `experts[t, j]`, of

        weights[t, j] * (epilogue(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e])

    `x` is [T, H], `up` is [E, H, 2I] or a pair of [E, H, I], and `down` is [E, I, H]. `experts` and
    `weights` are [T, k]. An expert of -1 adds nothing.
    """
    gate, up = _as_pair(up)
    given = LayerOperands(x, up, down, experts, weights, up_bias, down_bias, gate)
    views = list(map(_view, given._fields, given))
    expression = None if epilogue is None else traced(epilogue)
    layer, allocate = prepare_layer(
        expression, device and str(device), *[y and y.spec for y in views]
    )
    context, held = layer.context, LayerOperands(*views)
    if held.experts.spec.device == "cpu":
        _check_experts(as_numpy(held.experts), held.up.spec.shape[0])
    if layer.needs_gradient and records_gradients():
        return importlib.import_module("anygemm.torch.gradients").moe(given, expression, device)
    if layer.moves:
        views = [_brought(context, *pair) for pair in zip(given, views, strict=True)]
        layer, allocate = prepare_layer(expression, context.device, *[y and y.spec for y in views])
    result, memory = allocate(), context.memory
    pointers = {name: y.pointer for name, y in zip(given._fields, views, strict=True) if y}
    layer.run(pointers | {"d": memory.pointer(result), "m": held.x.spec.shape[0]})
    if memory is context.library and held.x.spec.device == context.device:
        return result
    return context.deliver(memory.view(result), to_host=held.x.spec.device == "cpu")


class PreparedLayer:
    """Everything about a layer that its operands' specs decide."""

    def __init__(
        self, specs: LayerOperands, epilogue: Expression | None, device: str | None
    ) -> None:
        arrays = {name: x for name, x in specs._asdict().items() if x}
        self.context = context = context_for(device_of(arrays, device), specs.x.library)
        self.moves = any(x.device != context.device for x in arrays.values())
        self.needs_gradient = any(x.needs_gradient for x in arrays.values())
        self._libraries = [x.library for x in arrays.values() if x.library.reaches(context.device)]
        arrived = specs._replace(**{name: context.arrival(x) for name, x in arrays.items()})
        self._layer = describe_layer(arrived, epilogue, context.device)

    @cached_property
    def plan(self) -> planner.LayerPlan:
        if 0 in self._layer.d.shape:
            return planner.LayerPlan(Plan("nothing", "the result is empty", ()), 0)
        return planner.plan(self.context.backend, self._layer)

    @cached_property
    def run(self) -> Callable[[Bindings], None]:
        context, (plan, size) = self.context, self.plan
        launch = context.runner(plan, self._libraries)
        allocate = context.memory.allocator((size,), dtypes.uint8, context.device)

        def run(given: Bindings) -> None:
            scratch = allocate()
            given[planner.SCRATCH] = context.memory.pointer(scratch)
            launch(given)

        return run


@plan_cache
def prepare_layer(
    epilogue: Expression | None, device: str | None, *specs: Any
) -> tuple[PreparedLayer, Callable[[], Any]]:
    """Gives the layer for these `LayerOperands`, and a function that allocates its result."""
    given = LayerOperands(*specs)
    keys = _without_tokens(given)
    layer = keys and _for_bucket(
        epilogue, device, bucket_bound(given.x.shape[0], given.x.device), *keys
    )
    layer = layer or PreparedLayer(given, epilogue, device)
    return layer, layer.context.memory.allocator(given.x.shape, given.x.dtype, layer.context.device)


def _without_tokens(specs: LayerOperands) -> LayerOperands | None:
    """Gives what calls of one bucket have in common, or None if this call is in no bucket."""
    by_token = {name: getattr(specs, name) for name in ("x", "experts", "weights")}
    if not all(len(x.shape) == 2 and x.shape[0] == specs.x.shape[0] > 1 for x in by_token.values()):
        return None
    keys: dict[str, Any] = {name: as_rows(x) for name, x in by_token.items()}
    return specs._replace(**keys) if all(keys.values()) else None


@plan_cache
def _for_bucket(
    epilogue: Expression | None, device: str | None, bound: int, *specs: Any
) -> PreparedLayer | None:
    """Gives None if each T needs its own plan, or its own words in an error."""
    tokens = Dynamic(bound)
    try:
        layer = PreparedLayer(
            LayerOperands(*(with_rows(x, tokens) if type(x) is tuple else x for x in specs)),
            epilogue,
            device,
        )
        return layer if not layer.moves and layer.plan else None
    except (TypeError, ValueError):
        return None


def _as_pair(up: Any) -> tuple[Any, Any]:
    """Nested lists are one array."""
    if type(up) not in (tuple, list) or all(type(x) in (tuple, list) for x in up):
        return None, up
    if len(up) != 2:
        raise ValueError(f"up has {len(up)} arrays; pass one, or a pair of the gate's and up's")
    return up[0], up[1]


def _view(name: str, operand: Any) -> Any:
    if operand is None and name in LayerOperands._field_defaults:
        return None
    is_weights = isinstance(operand, QuantizedTensor) and name in ("gate", "up", "down")
    return operand._view if is_weights else view(operand, name)


def _brought(context: DeviceContext, given: Any, held: View | None) -> View | None:
    if isinstance(given, QuantizedTensor):
        return given.to(context.device)._view
    return held and context.bring(held)


def _check_experts(experts: Any, count: int) -> None:
    """Checks numbers that the host can read. On a GPU, one that is out of range counts as -1."""
    if experts.size and not -1 <= experts.min() <= experts.max() < count:
        wrong = experts.min() if experts.min() < -1 else experts.max()
        raise ValueError(f"experts holds {wrong}, but up has {count}; use -1 for none")
