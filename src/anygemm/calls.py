"""From the specs of a call's operands to a compiled plan. All of it is cached by those specs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from anygemm.arrays import NUMPY, Spec, spec_of
from anygemm.caching import cached_property
from anygemm.dispatch import context_for, device_name
from anygemm.problem.describe import Operands, check_distinct, describe
from anygemm.problem.dynamic import Dynamic, bucket_bound
from anygemm.problem.epilogue import Expression
from anygemm.problem.operand import as_rows, with_rows
from anygemm.runtime.arguments import Bindings
from anygemm.runtime.compile import plan_cache
from anygemm.runtime.plan import Plan


class Options(NamedTuple):
    out_dtype: Any = None
    epilogue: Expression | None = None
    device: str | None = None
    solution: str | None = None


class Prepared:
    """Everything about a product that its operands' specs decide."""

    def __init__(self, specs: Operands, options: Options) -> None:
        arrays = {name: x for name, x in specs._asdict().items() if isinstance(x, Spec)}
        dense = [x for x in (specs.a, specs.b, specs.c, specs.out) if x and not x.packed]
        self.first: Spec = (*dense, specs.a)[0]
        """The operand whose library the result belongs to, and whose device it returns to."""
        self.context = context_for(device_of(arrays, options.device), self.first.library)
        device = self.context.device
        self.moves = any(spec.device != device for spec in arrays.values())
        self.needs_gradient = any(spec.needs_gradient for spec in arrays.values())
        self._libraries = [x.library for x in arrays.values() if x.library.reaches(device)]
        if specs.out:
            check_distinct(specs.out)
        self.arrived = specs._replace(**{k: self.context.arrival(x) for k, x in arrays.items()})
        self.problem, self.shape = describe(
            self.arrived, options.out_dtype, options.epilogue, device
        )
        self.dtype, self._solution = self.problem.d.dtype, options.solution

    @cached_property
    def plan(self) -> Plan:
        for plan in self.context.plans(self.problem):
            if self._solution in (None, plan.name) or self.problem.is_empty:
                return plan
        names = ", ".join(repr(plan.name) for plan in self.context.plans(self.problem))
        raise ValueError(f"solution {self._solution!r} cannot run this product; these can: {names}")

    @cached_property
    def run(self) -> Callable[[Bindings], None]:
        return self.context.runner(self.plan, self._libraries)


@plan_cache
def prepare(options: Options, *specs: Any) -> tuple[Prepared, int, Callable[[], Any]]:
    """Gives the product for these `Operands`, its M, and a function that allocates its result.

    Calls that differ only in their number of rows share their bucket's product.
    """
    given = Operands(*specs)
    m, keys = math.prod(given.a.shape[:-1]), _without_rows(given)
    product = keys and _for_bucket(options, bucket_bound(m, given.a.device), *keys)
    if product:
        shape = (*given.a.shape[:-1], product.shape[-1])
    else:
        product = Prepared(given, options)
        m, shape = product.problem.m, product.shape
    context = product.context
    return product, m, context.memory.allocator(shape, product.dtype, context.device)


def _without_rows(specs: Operands) -> Operands | None:
    """Gives what calls of one bucket have in common, or None if this call is in no bucket."""
    a, b, c, out, sizes, *_ = specs
    lead, is_grouped = a.shape[:-1], sizes is not None
    # A quantized A beside a dense B is the weights, whose rows do not change.
    fits = len(b.shape) == 2 + is_grouped and (b.packed or not a.packed)
    if math.prod(lead) < 2 or not fits or (is_grouped and len(lead) > 1):
        return None
    keys: dict[str, Any] = {"a": as_rows(a)}
    if c and not is_grouped and len(c.shape) > 1:
        keys["c"] = as_rows(c) if c.shape[:-1] == lead else _as_bias(c, len(a.shape))
    if out:
        keys["out"] = as_rows(out) if out.shape[:-1] == lead else None
    return specs._replace(**keys) if all(keys.values()) else None


@plan_cache
def _for_bucket(options: Options, bound: int, *specs: Any) -> Prepared | None:
    """Gives None if each M needs its own plan, or its own words in an error."""
    m = Dynamic(bound)
    try:
        product = Prepared(
            Operands(*(with_rows(x, m) if type(x) is tuple else x for x in specs)), options
        )
        return product if not product.moves and product.plan else None
    except (TypeError, ValueError):
        return None


def _as_bias(c: Spec, ndim: int) -> Spec | None:
    if len(c.shape) > ndim or math.prod(c.shape[:-1]) != 1:
        return None
    return spec_of(
        c.dtype, c.shape[-1:], c.strides[-1:], c.device, c.library, c.aligned, c.needs_gradient
    )


def device_of(specs: dict[str, Spec], asked: str | None) -> str:
    away = {name: spec for name, spec in specs.items() if spec.device != "cpu"}
    device = next((spec.device for spec in away.values()), "cpu")
    if asked is not None and device.partition(":")[0] != asked:
        is_rocm_torch = asked.startswith("cuda") and device.startswith("hip")
        device = device if is_rocm_torch else device_name(asked)
    for name, spec in specs.items():
        # Nobody means weights to be copied at every call, nor a tensor that could be moved.
        follows = asked is not None or name in ("group_sizes", "experts")
        follows |= spec.library is NUMPY and not spec.packed
        if spec.device != device and not (spec.device == "cpu" and follows):
            raise ValueError(
                f"{name} is on {spec.device} but the product is on {device}; move it with .to()"
            )
    return device
