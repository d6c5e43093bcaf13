"""The public products."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from functools import lru_cache
from numbers import Number
from typing import Any, NamedTuple

from anygemm import tensor
from anygemm.arrays import NUMPY, Spec, View, as_numpy, records_gradients, view
from anygemm.backends import conversions
from anygemm.backends.cpu.threads.pool import MAX_THREADS
from anygemm.caching import cached_property
from anygemm.dispatch import context_for, cpu_backend, device_name, to_numpy
from anygemm.formats.dtypes import as_dtype
from anygemm.problem.describe import Scalar, check_distinct, check_group_sizes, describe
from anygemm.problem.epilogue import Expression, traced
from anygemm.problem.operand import Dense, Packed, PackedSpec, Slot, packed_spec_of
from anygemm.runtime.plan import Given, Plan
from anygemm.tensor import PackedView, QuantizedTensor

Epilogue = str | Callable[[Any], Any] | None
Solution = Plan | str | None
_NAMES = ("a", "b", "c", "out", "group_sizes", "alpha", "beta")


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue = None,
    device: Any = None,
    solution: Solution = None,
) -> Any:
    """`epilogue(alpha * a @ b + beta * c)`, with shapes as in `matmul`.

    Either of `a` and `b` may be a `QuantizedTensor`. The result is on the operands' device, in
    the first dense operand's array library, and is `out` if that is given.
    """
    return _multiply(a, b, c, out, None, alpha, beta, out_dtype, epilogue, device, solution)


def grouped_gemm(
    a: Any,
    b: Any,
    group_sizes: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue = None,
    device: Any = None,
    solution: Solution = None,
) -> Any:
    """As `gemm`, for experts: the first `group_sizes[0]` rows of `a` take `b[0]` and `c[0]`.

    `a` is [T, K], `b` is [E, K, N] and `c` is [E, N]. Rows that no group has give zeros.
    """
    if group_sizes is None:
        raise TypeError("group_sizes is None; give the number of rows for each expert")
    return _multiply(a, b, c, out, group_sizes, alpha, beta, out_dtype, epilogue, device, solution)


def explain(a: Any, b: Any, c: Any = None, **options: Any) -> Plan:
    """The plan that `gemm` would run, or `grouped_gemm` if `group_sizes=` is given."""
    return _planned(a, b, c, **options).plan


def solutions(a: Any, b: Any, c: Any = None, **options: Any) -> list[Plan]:
    """Every plan that could run, best first. It takes what `explain` takes."""
    call = _planned(a, b, c, **options)
    return list(call.context.plans(call.problem))


def set_num_threads(n: int) -> None:
    """For CPU products. The results do not depend on it."""
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS}, not {n}")
    cpu_backend().threads = int(n)
    _prepared.cache_clear()
    tensor.forget_plans()


def get_num_threads() -> int:
    return cpu_backend().threads


class _Held(NamedTuple):
    """A scalar that the host holds, in the shape of a `View`."""

    spec: Scalar
    pointer: float
    imaginary: float


class _Absent(NamedTuple):
    spec: None = None
    pointer: int = 0


_ABSENT, _PLAIN = _Absent(), (None,) * 4
_ONE = _Held(Scalar.WHOLE, 1.0, 0.0)


class _Call:
    """Everything about a call that its operands' specs decide."""

    def __init__(
        self,
        a: Spec | PackedSpec,
        b: Spec | PackedSpec,
        c: Spec | None,
        out: Spec | None,
        sizes: Spec | None,
        alpha: Spec | Scalar,
        beta: Spec | Scalar,
        out_dtype: Any,
        epilogue: Expression | None,
        device: str | None,
        solution: str | None,
    ) -> None:
        given = (a, b, c, out, sizes, alpha, beta)
        specs = {
            n: s for n, s in zip(_NAMES, given, strict=True) if isinstance(s, Spec | PackedSpec)
        }
        first = next((s for s in (a, b, c, out) if isinstance(s, Spec)), a)
        # NumPy operands that follow the others to a GPU get their result back as NumPy.
        self.context = context_for(_device_of(specs, device), first.library)
        self.moves = any(spec.device != self.context.device for spec in specs.values())
        self.needs_gradient = any(spec.needs_gradient for spec in specs.values())
        self._libraries = [
            s.library for s in specs.values() if s.library.reaches(self.context.device)
        ]
        if out:
            check_distinct(out)
        a, b, c, out, sizes, alpha, beta = map(self._arrival, given)
        self.problem, self.shape = describe(
            a, b, c, out, sizes, alpha, beta, out_dtype, epilogue, self.context.device
        )
        self._solution = solution

    @cached_property
    def plan(self) -> Plan:
        for plan in self.context.plans(self.problem):
            if self._solution in (None, plan.name) or self.problem.is_empty:
                return plan
        names = ", ".join(repr(plan.name) for plan in self.context.plans(self.problem))
        raise ValueError(f"solution {self._solution!r} cannot run this product; these can: {names}")

    @cached_property
    def run(self) -> Callable[[Given], None]:
        return self.context.runner(self.plan, self._libraries)

    @cached_property
    def allocate(self) -> Callable[[], Any]:
        return self.context.memory.allocator(self.shape, self.problem.d.dtype, self.context.device)

    def _arrival(self, spec: Any) -> Any:
        if isinstance(spec, PackedSpec) and spec.device != self.context.device:
            stored = spec.matrices.stored
            moved = Packed.new(
                self.context.backend.layout(stored.layout.format), stored.shape, Slot.B
            )
            moved = moved.mT if spec.matrices.transposed else moved
            return packed_spec_of(moved, spec.is_vector, self.context.device, spec.library)
        return self.context.arrival(spec) if isinstance(spec, Spec) else spec


_prepared = lru_cache(maxsize=4096)(_Call)


def _multiply(
    a: Any,
    b: Any,
    c: Any,
    out: Any,
    sizes: Any,
    alpha: Any,
    beta: Any,
    out_dtype: Any,
    epilogue: Epilogue,
    device: Any,
    solution: Solution,
) -> Any:
    views = x, y, z, d, groups, p, q = _views(a, b, c, out, sizes, alpha, beta)
    is_plain = out_dtype is None and epilogue is None and device is None and solution is None
    options = _PLAIN if is_plain else _options(out_dtype, epilogue, device, solution)
    call = _prepared(x[0], y[0], z[0], d[0], groups[0], p[0], q[0], *options)
    if call.needs_gradient and records_gradients():
        return importlib.import_module("anygemm.torch.gradients").multiply(
            a, b, c, out, sizes, alpha, beta, out_dtype, epilogue, device, solution
        )
    if sizes is not None and groups.spec.device == "cpu":
        check_group_sizes(as_numpy(groups), call.problem.m)
    if call.moves:
        return _multiply_moved(call, (a, b), views, options, out)
    if out is not None:
        _run_into(call, views, options)
        d.spec.library.note_written(out)
        return out
    result, context = call.allocate(), call.context
    call.run(
        (x[1], y[1], z[1], context.memory.pointer(result), groups[1], p[1], p[2], q[1], q[2], 0)
    )
    return (
        result
        if context.memory is context.library
        else context.deliver(context.memory.view(result))
    )


def _planned(
    a: Any,
    b: Any,
    c: Any,
    *,
    group_sizes: Any = None,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue = None,
    device: Any = None,
    solution: Solution = None,
) -> _Call:
    views = _views(a, b, c, out, group_sizes, alpha, beta)
    return _prepared(
        *[held.spec for held in views], *_options(out_dtype, epilogue, device, solution)
    )


def _views(a: Any, b: Any, c: Any, out: Any, sizes: Any, alpha: Any, beta: Any) -> list[Any]:
    return [
        a._view if isinstance(a, QuantizedTensor) else view(a, "a"),
        b._view if isinstance(b, QuantizedTensor) else view(b, "b"),
        _ABSENT if c is None else view(c, "c"),
        _ABSENT if out is None else _writable_view(out),
        _ABSENT if sizes is None else view(sizes, "group_sizes"),
        _ONE if type(alpha) is int and alpha == 1 else _scalar(alpha, "alpha"),
        _ONE if type(beta) is int and beta == 1 else _scalar(beta, "beta"),
    ]


def _options(
    out_dtype: Any, epilogue: Epilogue, device: Any, solution: Solution
) -> tuple[Any, ...]:
    if solution is not None and not isinstance(solution, Plan | str):
        raise TypeError(f"solution must be one of solutions(...), or its name, not {solution!r}")
    return (
        None if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
        None if epilogue is None else traced(epilogue),
        None if device is None else str(device),
        solution.name if isinstance(solution, Plan) else solution,
    )


def _given(views: list[Any], d: int) -> Given:
    a, b, c, _, sizes, alpha, beta = views
    return (a[1], b[1], c[1], d, sizes[1], alpha[1], alpha[2], beta[1], beta[2], 0)


def _writable_view(out: Any) -> View:
    held = view(out, "out")
    if (held.owner is not out and held is not out) or not held.spec.library.is_writable(out):
        raise ValueError("out cannot be written in place; pass a plain, writable array, or none")
    return held


def _scalar(number: Any, name: str) -> _Held | View:
    if not isinstance(number, Number):
        if isinstance(number, str | None):
            raise TypeError(f"{name} must be a number or an array, not {number!r}")
        held = view(number, name)
        if any(extent != 1 for extent in held.spec.shape):
            raise ValueError(f"{name} is {held.spec.shape}; it must be one number")
        if held.spec.device != "cpu" or (held.spec.needs_gradient and records_gradients()):
            return held
        number = as_numpy(held).item()
        if not isinstance(number, Number):
            raise TypeError(f"{name} must be a number, not {number!r}")
    value = complex(number)  # type: ignore[call-overload]
    if value.imag:
        return _Held(Scalar.COMPLEX, value.real, value.imag)
    is_whole = value.real.is_integer() and abs(value.real) < 2**31
    kind = Scalar.ZERO if value == 0 else Scalar.WHOLE if is_whole else Scalar.REAL
    return _Held(kind, value.real, 0.0)


def _device_of(specs: dict[str, Spec | PackedSpec], asked: str | None) -> str:
    away = {name: spec for name, spec in specs.items() if spec.device != "cpu"}
    device = next((spec.device for spec in away.values()), "cpu")
    if asked is not None and device.partition(":")[0] != asked:
        is_rocm_torch = asked.startswith("cuda") and device.startswith("hip")
        device = device if is_rocm_torch else device_name(asked)
    for name, spec in specs.items():
        # Nobody means weights to be copied at every call, nor a tensor that could be moved.
        follows = asked is not None or name == "group_sizes"
        follows |= spec.library is NUMPY and isinstance(spec, Spec)
        if spec.device != device and not (spec.device == "cpu" and follows):
            raise ValueError(
                f"{name} is on {spec.device} but the product is on {device}; move it with .to()"
            )
    return device


def _run_into(call: _Call, views: list[Any], options: tuple[Any, ...]) -> None:
    out = views[3]
    addend = 2 if call.problem.sizes is None else None  # a group's rows all read one row of c
    if not any(_overlaps(held, out, is_c=i == addend) for i, held in enumerate(views) if i != 3):
        call.run(_given(views, out.pointer))
        return
    context, spec = call.context, out.spec
    spare = context.empty(spec.shape, spec.dtype)
    specs = [spare.spec if i == 3 else held.spec for i, held in enumerate(views)]
    _prepared(*specs, *options).run(_given(views, spare.pointer))
    source, target = (
        Dense.of(held.spec, slot).broadcast((1, 1, *spec.shape))
        for held, slot in ((spare, Slot.A), (out, Slot.D))
    )
    context.run(
        conversions.plan([conversions.copy(context.backend, source, target)]), a=spare, d=out
    )


def _overlaps(held: Any, out: View, is_c: bool) -> bool:
    if not isinstance(held, View):
        return False
    mine, theirs = out.spec, held.spec
    is_alike = (mine.dtype, mine.shape, mine.strides) == (
        theirs.dtype,
        theirs.shape,
        theirs.strides,
    )
    if is_c and held.pointer == out.pointer and is_alike:
        return False  # each element is read just before it is written
    (low, high), (start, stop) = mine.span, theirs.span
    return out.pointer + low < held.pointer + stop and held.pointer + start < out.pointer + high


def _multiply_moved(
    call: _Call, factors: tuple[Any, Any], views: list[Any], options: tuple[Any, ...], out: Any
) -> Any:
    """Copies operands from the host to the device, and the result back."""
    context, target = call.context, views[3]
    call.plan  # noqa: B018  (a bad solution fails before anything is copied)
    moved = [context.bring(held) if isinstance(held, View) else held for held in views]
    for i, factor in enumerate(factors):
        if isinstance(views[i], PackedView):
            moved[i] = factor.to(context.device)._view
    if out is None:
        moved[3] = context.empty(call.shape, call.problem.d.dtype)
    _run_into(_prepared(*[held.spec for held in moved], *options), moved, options)
    if out is None:
        return context.deliver(moved[3], to_host=_first_dense(views).spec.device == "cpu")
    if target.spec.device != context.device:
        as_numpy(target)[...] = to_numpy(moved[3])
    target.spec.library.note_written(out)
    return out


def _first_dense(views: list[Any]) -> Any:
    return next((held for held in views[:4] if isinstance(held, View)), views[0])
