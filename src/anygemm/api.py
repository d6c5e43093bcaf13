"""The public products."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Number
from operator import itemgetter
from typing import Any, NamedTuple

from anygemm.arrays import Spec, View, as_numpy, check_eager, records_gradients, view
from anygemm.backends import conversions
from anygemm.backends.cpu.threads.pool import MAX_THREADS
from anygemm.calls import Options, Prepared, prepare
from anygemm.dispatch import cpu_backend, to_numpy
from anygemm.formats.dtypes import as_dtype
from anygemm.problem.describe import Operands, Scalar, check_group_sizes
from anygemm.problem.epilogue import Expression, traced
from anygemm.problem.operand import Dense
from anygemm.runtime.arguments import Bindings, bind
from anygemm.runtime.compile import forget_plans, plan_cache
from anygemm.runtime.plan import Plan
from anygemm.tensor import QuantizedTensor

EpilogueLike = str | Callable[..., Any] | Expression | None
Solution = Plan | str | None


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: EpilogueLike = None,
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
    epilogue: EpilogueLike = None,
    device: Any = None,
    solution: Solution = None,
) -> Any:
    """As `gemm`, for experts: the first `group_sizes[0]` rows of `a` take `b[0]` and `c[0]`.

    `a` is [T, K], `b` is [E, K, N] and `c` is [E, N]. Rows that no group has give zeros.
    """
    if group_sizes is None:
        raise TypeError("group_sizes is None; give the number of rows for each expert")
    return _multiply(a, b, c, out, group_sizes, alpha, beta, out_dtype, epilogue, device, solution)


def direct(a: View, b: View, c: Any, options: Options, up: Any = None) -> Any:
    """A short way to a product, for a layer whose operands are on one device.

    The caller knows that no gradient is needed. `up` is the second half of a gated B.
    """
    c, up = c or _ABSENT, up or _ABSENT
    run = by_addresses(options, a.spec, b.spec, c.spec, up.spec)
    return run(a.pointer, b.pointer, c.pointer, up.pointer)


@plan_cache
def by_addresses(options: Options, a: Spec, b: Spec, c: Any, up: Any) -> Callable[..., Any]:
    """Gives a function that does as `direct` does, given the addresses of such operands."""
    product, m, allocate = prepare(options, a, b, c, None, None, _ONE.spec, _ONE.spec, up)
    fixed = _bindings((*[_ABSENT] * 5, _ONE, _ONE), 0, m) | {"up": 0}
    launch, pointer = product.run, product.context.memory.pointer

    def run(a: int, b: int, c: int, up: int) -> Any:
        given, result = fixed.copy(), allocate()
        given["a"], given["b"], given["c"], given["up"], given["d"] = a, b, c, up, pointer(result)
        launch(given)
        return result

    return run


def explain(a: Any, b: Any, c: Any = None, **options: Any) -> Plan:
    """The plan that `gemm` would run, or `grouped_gemm` if `group_sizes=` is given."""
    return next(_plans(a, b, c, every=False, **options))


def solutions(a: Any, b: Any, c: Any = None, **options: Any) -> list[Plan]:
    """Every plan that could run, best first. It takes what `explain` takes."""
    return list(_plans(a, b, c, every=True, **options))


def set_num_threads(n: int) -> None:
    """Sets how many threads a CPU product may use. The results do not depend on it."""
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"n must be from 1 to {MAX_THREADS}, not {n}")
    cpu_backend().threads = int(n)
    forget_plans()


def get_num_threads() -> int:
    return cpu_backend().threads


class _Held(NamedTuple):
    """A scalar that the host holds, or no operand at all, in the shape of a `View`."""

    spec: Scalar | None
    pointer: float
    imaginary: float


_ABSENT, _ONE = _Held(None, 0, 0), _Held(Scalar.WHOLE, 1.0, 0.0)
_PLAIN = Options()


def _multiply(
    a: Any,
    b: Any,
    c: Any,
    out: Any,
    sizes: Any,
    alpha: Any,
    beta: Any,
    out_dtype: Any,
    epilogue: EpilogueLike,
    device: Any,
    solution: Solution,
) -> Any:
    views = _views(a, b, c, out, sizes, alpha, beta)
    of_a, of_b, of_c, of_out, of_sizes, of_alpha, of_beta = views
    is_plain = out_dtype is None and epilogue is None and device is None and solution is None
    options = _PLAIN if is_plain else _options(out_dtype, epilogue, device, solution)
    product, m, allocate = prepare(
        options,
        of_a.spec,
        of_b.spec,
        of_c.spec,
        of_out.spec,
        of_sizes.spec,
        of_alpha.spec,
        of_beta.spec,
    )
    context = product.context
    if product.needs_gradient and records_gradients():
        return importlib.import_module("anygemm.torch.gradients").multiply(
            a, b, c, out, sizes, alpha, beta, out_dtype, epilogue, device, solution
        )
    if product.first.packed:
        check_eager(context.library)
    if sizes is not None and of_sizes.spec.device == "cpu":
        check_group_sizes(as_numpy(of_sizes), m)
    if product.moves:
        return _multiply_moved(product, Operands(*views), Operands(a, b, c, out), options)
    if out is not None:
        _run_into(product, m, views, options)
        of_out.spec.library.note_written(out)
        return out
    result, memory = allocate(), context.memory
    product.run(_bindings(views, memory.pointer(result), m))
    return result if memory is context.library else context.deliver(memory.view(result))


def _plans(
    a: Any,
    b: Any,
    c: Any,
    *,
    every: bool,
    group_sizes: Any = None,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: EpilogueLike = None,
    device: Any = None,
    solution: Solution = None,
) -> Iterator[Plan]:
    """Gives plans of this call's bucket, described with the call's own M."""
    specs = Operands(*map(_spec, _views(a, b, c, out, group_sizes, alpha, beta)))
    options = _options(out_dtype, epilogue, device, solution)
    exact = Prepared(specs, options)
    product, m, _ = prepare(options, *exact.arrived)
    for plan in product.context.plans(product.problem) if every else [product.plan]:
        launches = (replace(x, blocks=bind([x.blocks])({"m": m})[0]) for x in plan.launches)
        yield replace(plan, problem=str(exact.problem), launches=tuple(launches))


_spec = itemgetter(0)


def _views(a: Any, b: Any, c: Any, out: Any, sizes: Any, alpha: Any, beta: Any) -> tuple[Any, ...]:
    """Gives the fields of `Operands` but `up`. A plain tuple is quicker to make and take apart."""
    return (
        a._view if isinstance(a, QuantizedTensor) else view(a, "a"),
        b._view if isinstance(b, QuantizedTensor) else view(b, "b"),
        _ABSENT if c is None else view(c, "c"),
        _ABSENT if out is None else _writable_view(out),
        _ABSENT if sizes is None else view(sizes, "group_sizes"),
        _ONE if type(alpha) is int and alpha == 1 else _scalar(alpha, "alpha"),
        _ONE if type(beta) is int and beta == 1 else _scalar(beta, "beta"),
    )


def _options(out_dtype: Any, epilogue: EpilogueLike, device: Any, solution: Solution) -> Options:
    if solution is not None and not isinstance(solution, Plan | str):
        raise TypeError(f"solution must be one of solutions(...), or its name, not {solution!r}")
    return Options(
        None if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
        None if epilogue is None else traced(epilogue),
        None if device is None else str(device),
        solution.name if isinstance(solution, Plan) else solution,
    )


def _bindings(views: tuple[Any, ...], d: int, m: int) -> Bindings:
    a, b, c, _, sizes, alpha, beta = views[:7]
    return {
        "a": a.pointer,
        "b": b.pointer,
        "c": c.pointer,
        "d": d,
        "sizes": sizes.pointer,
        "alpha": alpha.pointer,
        "alpha_imag": alpha[2],
        "beta": beta.pointer,
        "beta_imag": beta[2],
        "m": m,
    }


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


def _run_into(product: Prepared, m: int, views: tuple[Any, ...], options: Options) -> None:
    """Goes through a spare array if `out` overlaps an input."""
    a, b, c, out, sizes, alpha, beta = views[:7]
    # C may be `out` itself, unless all rows of a group read the same row of it.
    overlaps = _overlaps(c, out, is_c=sizes is _ABSENT)
    if not overlaps and not any(_overlaps(x, out, False) for x in (a, b, sizes, alpha, beta)):
        product.run(_bindings(views, out.pointer, m))
        return
    context = product.context
    spare = context.empty(out.spec.shape, out.spec.dtype)
    product, m, _ = prepare(options, *map(_spec, (a, b, c, spare, sizes, alpha, beta)))
    product.run(_bindings(views, spare.pointer, m))
    source, target = (
        Dense.of(x.spec, base).broadcast((1, 1, *out.spec.shape))
        for x, base in ((spare, "x"), (out, "y"))
    )
    context.run([conversions.copy(context.backend, source, target)], x=spare, y=out)


def _overlaps(held: Any, out: View, is_c: bool) -> bool:
    if not isinstance(held, View) or held.spec.packed:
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


def _multiply_moved(product: Prepared, views: Operands, given: Operands, options: Options) -> Any:
    """Copies operands from the host to the device, and the result back."""
    context, target = product.context, views.out
    prepare(options, *product.arrived)[0].plan  # noqa: B018  (a bad solution fails before a copy)
    moved = views._replace(
        **{
            name: getattr(given, name).to(context.device)._view
            if x.spec.packed
            else context.bring(x)
            for name, x in views._asdict().items()
            if isinstance(x, View)
        }
    )
    if given.out is None:
        moved = moved._replace(out=context.empty(product.shape, product.dtype))
    _run_into(*prepare(options, *map(_spec, moved[:7]))[:2], moved, options)
    if given.out is None:
        return context.deliver(moved.out, to_host=product.first.device == "cpu")
    if target.spec.device != context.device:
        as_numpy(target)[...] = to_numpy(moved.out)
    target.spec.library.note_written(given.out)
    return given.out
