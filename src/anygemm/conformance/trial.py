"""Runs one product of the suite, and says what was wrong."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from anygemm import api, reference
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.conformance import data
from anygemm.conformance.cases import Case, Size
from anygemm.conformance.data import Array, Generator, Guarded
from anygemm.dispatch import open_device
from anygemm.formats import Format, dtypes
from anygemm.formats.dtypes import as_dtype
from anygemm.runtime.plan import Plan


def check_product(
    case: Case, device: str, random: Generator, other_solutions: int | None, brief: bool
) -> list[str]:
    if case.scale_bytes:
        runs = [(case.sizes[0], False, case.scale_bytes)]
        runs += [(case.sizes[0], False, (byte,)) for byte in case.scale_bytes]
    elif brief:
        runs = [(size, i % 2 == 0, ()) for i, size in enumerate(case.sizes[::-1])]
    else:
        runs = [(size, exact, ()) for size in case.sizes for exact in (True, False)]
    faults: list[str] = []
    for size, exact, scale_bytes in runs:
        trial = Trial(case, size, exact, scale_bytes, device, random)
        best, *others = trial.solutions()
        count = len(others) if other_solutions is None else other_solutions * exact
        what = f"scale bytes {scale_bytes[0]}..." if scale_bytes else "exact" if exact else "random"
        for plan in [best, *(others[i] for i in random.permutation(len(others))[:count])]:
            faults += (f"{plan.name}, {size}, {what}: {fault}" for fault in trial.run(plan))
    return faults


def faults_of(result: Array, expected: reference.Expected) -> Iterator[str]:
    if (misses := expected.misses(result)).any():
        at = tuple(np.argwhere(misses)[0].tolist())
        yield f"{misses.sum()} wrong; D{list(at)} is {result[at]}, not {expected.value[at]}"


class Trial:
    """One product's operands and its expected result."""

    def __init__(
        self,
        case: Case,
        size: Size,
        exact: bool,
        scale_bytes: tuple[int, ...],
        device: str,
        random: Generator,
    ) -> None:
        self.case, self.exact, self.device, self.random = case, exact, device, random
        m, n, k = size
        n = max(n, len(scale_bytes))
        experts = (len(case.groups),) if case.groups else case.batches[1]
        self.a, a, of_a = self._operand(case.a, (*case.batches[0], m, k), case.layouts[0], ())
        self.b, b, of_b = self._operand(case.b, (*experts, k, n), case.layouts[1], scale_bytes)
        whole = (*np.broadcast_shapes(*case.batches), m, n)
        self.c, c = None, None
        self.shape = (*whole[:-1], n // 2) if case.epilogue in reference.GATES else whole
        if case.c:
            shape = (*experts, n) if case.groups else whole
            values = data.dense_values(shape, as_dtype(case.c, "c"), exact, random)
            unread = data.poison(values.dtype) if case.beta == 0 else values
            placed = Guarded.place(np.broadcast_to(unread, shape), case.layouts[2], device)
            self.c, c = placed.array, placed.values
        self.expected, self.is_exact = self._expect(a, b, c, of_a, of_b)
        self.options: dict[str, Any] = {"alpha": case.alpha, "beta": case.beta}
        if case.scalars_on_device:
            self.options = {k: self._on_device(np.float32(x)) for k, x in self.options.items()}
        self.options |= {"epilogue": case.epilogue, "device": device}
        if case.groups:
            self.options["group_sizes"] = self._on_device(np.array(case.groups, np.int32))

    def solutions(self) -> list[Plan]:
        return api.solutions(self.a, self.b, self.c, out=self.new_d().array, **self.options)

    def run(self, solution: Plan) -> Iterator[str]:
        d = self.new_d()
        self.multiply(d.array, solution)
        result, is_intact = d.read()
        if not is_intact:
            yield "wrote outside D"
        yield from self.judge(result, solution)

    def multiply(self, out: Any, solution: Plan | None) -> None:
        multiply = api.grouped_gemm if self.case.groups else api.gemm
        multiply(self.a, self.b, c=self.c, out=out, solution=solution, **self.options)

    def judge(self, result: Array, solution: Plan) -> Iterator[str]:
        expected = self.expected
        if self.is_exact and not solution.rescales:
            expected = expected._replace(slack=np.zeros_like(expected.slack))
        yield from faults_of(result, expected.within(solution.tolerance))

    def new_d(self) -> Guarded:
        nans = np.broadcast_to(data.poison(as_dtype(self.case.d, "d")), self.shape)
        return Guarded.place(nans, self.case.layouts[3], self.device)

    def _on_device(self, values: Any) -> Any:
        return Guarded.place(np.asarray(values), "r", self.device).array

    def _operand(
        self, kind: str | Format, shape: tuple[int, ...], layout: str, scale_bytes: tuple[int, ...]
    ) -> tuple[Any, Array, Array]:
        is_unread = self.case.alpha == 0
        return data.operand(
            kind, shape, layout, self.exact, self.random, self.device, scale_bytes, is_unread
        )

    def _expect(
        self, a: Array, b: Array, c: Array | None, of_a: Array, of_b: Array
    ) -> tuple[reference.Expected, bool]:
        """Gives the result with its bound, and whether plain sums would give it exactly."""
        case = self.case
        is_double = any(kind in ("float64", "complex128") for kind in (case.a, case.b))
        acc_type = dtypes.float64 if is_double else dtypes.float32
        options: dict[str, Any] = {"alpha": case.alpha, "beta": case.beta}
        options |= {"epilogue": case.epilogue, "sums": acc_type}
        if case.groups:
            value = np.zeros(self.shape, complex if np.iscomplexobj(a) else float)
            slack, size = np.zeros((2, *self.shape))
            for group, stop in enumerate(np.cumsum(case.groups)):
                rows, bias = slice(stop - case.groups[group], stop), None if c is None else c[group]
                value[rows], slack[rows], size[rows] = reference.product(
                    a[rows], b[group], bias, magnitudes=(of_a[rows], of_b[group]), **options
                )
        else:
            value, slack, size = reference.product(a, b, c, magnitudes=(of_a, of_b), **options)
        backend = open_device(self.device)[0]
        gpu = backend.gpu if isinstance(backend, GpuBackend) else None
        if gpu and not gpu.keeps_subnormals and "float16" in (case.a, case.b) and case.alpha:
            slack = slack + abs(case.alpha) * reference.lost_to_flushing(a, b)
        is_exact = self.exact and case.epilogue in (None, "relu") and (not gpu or gpu.adds_exactly)
        return reference.Expected(value, slack, size), is_exact or case.d == "int32"
