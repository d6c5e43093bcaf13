"""A product to time, its operands, and the rivals that can run it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anygemm as ag
from anygemm import reference
from anygemm.arrays import view
from anygemm.bench.race import Result, Rival, Timing, race
from anygemm.bench.weights import integer_tensor, rebuilt
from anygemm.dispatch import device_name, to_numpy
from anygemm.formats import FORMATS, Format, as_format, dtypes

COLD_BYTES = 256 << 20
"""Copies of the weights fill this many bytes and take turns, so that no cache holds the next."""
MAX_COPIES = 48
DENSE_TYPES = ("float64", "float32", "float16", "bfloat16", "complex64", "complex128", "int8")
CHECKED = 48
"""The number of rows, and of columns, of each result that are compared with the reference."""


@dataclass(frozen=True)
class Workload:
    m: int
    n: int
    k: int
    a: str | Format = "float32"
    b: str | Format = "float32"
    layouts: str = "rc"
    """The layouts of A and B: `r`ow-major or `c`olumn-major. Weights held as [N, K] are "c"."""
    step: int = 1
    """A factor on every stride of A and B."""
    bias: bool = False
    batch: tuple[int, ...] = ()
    quantizes_a: bool = False
    """Whether the timed call includes quantizing A."""
    spread: int = 0
    """Every other row of the [N, K] weights is scaled by 2**-spread."""

    def __post_init__(self) -> None:
        if len(self.layouts) != 2 or set(self.layouts) - set("rc"):
            raise ValueError(f"layouts must be rr, rc, cr or cc, not {self.layouts!r}")
        for kind in (self.a, self.b):
            if not _is_format(kind) and kind not in DENSE_TYPES:
                raise ValueError(f"{kind!r} is none of {', '.join((*FORMATS, *DENSE_TYPES))}")
        if not _is_format(self.a) and not _is_format(self.b) and self.a != self.b:
            raise ValueError(f"peers need dense operands of one type, not {self.a} and {self.b}")
        if self.spread and _is_integer(self.b):
            raise ValueError(f"spread needs weights whose elements are floats, not {self.b}")

    def __str__(self) -> str:
        sizes = " x ".join(map(str, (*self.batch, self.m, self.n, self.k)))
        notes = [self.layouts] * (self.layouts != "rc") + [f"step {self.step}"] * (self.step > 1)
        notes += [f"spread {self.spread}"] * (self.spread > 0)
        return ", ".join([f"{self.a} x {self.b}", sizes, *notes, *["bias"] * self.bias])


class WorkloadData:
    """A workload's random operands on a device. Peers get them dequantized to `peer_type`."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload, self.device = workload, device
        dense = [kind for kind in (workload.a, workload.b) if not _is_format(kind)]
        self.peer_type = str(dense[0]) if dense else "float32" if device == "cpu" else "bfloat16"
        self._random = np.random.default_rng(0)
        self.x = self._matrix(workload.m, workload.k, workload.layouts[0])
        self.w = self._matrix(workload.k, workload.n, workload.layouts[1])
        if workload.spread:
            self.w[..., ::2] *= 2.0**-workload.spread
        self.a, self.b = self._operand(self.x, 0), self._operand(self.w, 1)
        self.c = self._matrix(1, workload.n, "r") if workload.bias else None

    def copies(self, weights: Any, again: Callable[[], Any]) -> list[Any]:
        return [weights, *(again() for _ in range(min(COLD_BYTES // weights.nbytes, MAX_COPIES)))]

    def ours(self, every_solution: bool) -> dict[str, Rival]:
        workload = self.workload
        again = rebuilt if _is_format(workload.b) else lambda b: self._like(b, 1)
        weights = self.copies(self.b, lambda: again(self.b))
        out_dtype = self.peer_type if _is_format(workload.a) and _is_format(workload.b) else None

        def rival(solution: ag.Plan | None) -> Rival:
            def call(i: int) -> Any:
                a = self._quantized(self.x, 0) if workload.quantizes_a else self.a
                return ag.gemm(a, weights[i], self.c, out_dtype=out_dtype, solution=solution)

            return Rival(call, len(weights))

        self.plans = ag.solutions(self.a, self.b, self.c, out_dtype=out_dtype)
        others = {f"anygemm {plan.name}": rival(plan) for plan in self.plans[1:] if every_solution}
        return {"anygemm": rival(None), **others}

    def peers(self) -> dict[str, Rival]:
        a, b = (self._dequantized(x, i) for i, x in enumerate((self.a, self.b)))
        weights, c = self.copies(b, lambda: self._like(b, 1)), self.c
        if self.device != "cpu":
            return {"cuBLAS": _torch_rival(a, weights, c)}
        found = {}
        if a.dtype.kind in "fc" and a.itemsize >= 4:
            found["NumPy"] = _numpy_rival(a, weights, c)
            if importlib.util.find_spec("torch"):
                from torch import from_numpy

                bias = None if c is None else from_numpy(c)
                found["PyTorch"] = _torch_rival(from_numpy(a), list(map(from_numpy, weights)), bias)
        else:
            bias = None if c is None else c.astype(np.float32)
            wide = [w.astype(np.float32) for w in weights]
            found["NumPy float32"] = _numpy_rival(a.astype(np.float32), wide, bias)
        return found

    def checker(self) -> Callable[[str, Any], float]:
        """Gives a function that measures a result's error, and holds ours to the error bound."""
        workload = self.workload
        rows, columns = (
            np.linspace(0, n - 1, CHECKED, dtype=int) for n in (workload.m, workload.n)
        )
        (a, of_a), (b, of_b) = (
            _sample(self.a, (..., rows, slice(None))),
            _sample(self.b, (..., columns)),
        )
        c = None if self.c is None else _on_host(self.c[..., columns])
        acc_type = dtypes.float64 if self.peer_type in ("float64", "complex128") else dtypes.float32
        expected = reference.product(a, b, c, sums=acc_type, magnitudes=(of_a, of_b))

        def error_of(name: str, result: Any) -> float:
            sample = _on_host(result[..., rows, :][..., columns])
            plan = next((x for x in self.plans if name == f"anygemm {x.name}"), self.plans[0])
            if name.startswith("anygemm") and expected.within(plan.tolerance).misses(sample).any():
                raise AssertionError(f"{name} gave a wrong result for {workload}")
            miss = np.abs(sample.astype(expected.value.dtype) - expected.value)
            return float(miss.max() / np.abs(expected.value).max())

        return error_of

    def _matrix(self, rows: int, columns: int, layout: str) -> Any:
        shape = (*self.workload.batch, rows, columns)
        gain = 30 if self.peer_type == "int8" else 1
        if self.device == "cpu":
            values = self._random.standard_normal(shape, np.float32) * gain
            if self.peer_type.startswith("complex"):
                values = values + 1j * self._random.standard_normal(shape, np.float32)
            return self._laid_out(values.astype(self.peer_type), layout)
        import torch

        numbers = torch.randn(shape, device=self.device.replace("hip", "cuda")) * gain
        return self._laid_out(numbers.to(getattr(torch, self.peer_type)), layout)

    def _laid_out(self, values: Any, layout: str) -> Any:
        if layout == "c":
            return self._laid_out(values.mT, "r").mT
        shape = (*values.shape[:-1], values.shape[-1] * self.workload.step)
        buffer = np.zeros(shape, values.dtype) if self.device == "cpu" else values.new_zeros(shape)
        buffer[..., :: self.workload.step] = values
        return buffer[..., :: self.workload.step]

    def _like(self, values: Any, which: int) -> Any:
        return self._laid_out(values, self.workload.layouts[which])

    def _operand(self, values: Any, which: int) -> Any:
        kind = (self.workload.a, self.workload.b)[which]
        if _is_integer(kind):
            return integer_tensor(values, as_format(kind), self._axis(which), self._random)
        return self._quantized(values, which) if _is_format(kind) else values

    def _quantized(self, values: Any, which: int) -> ag.QuantizedTensor:
        kind = (self.workload.a, self.workload.b)[which]
        return ag.quantize(values, kind, axis=self._axis(which))

    def _axis(self, which: int) -> int:
        return -1 if self.workload.layouts[which] == "r" else -2

    def _dequantized(self, operand: Any, which: int) -> Any:
        is_quantized = isinstance(operand, ag.QuantizedTensor)
        return self._like(operand.dequantize(self.peer_type), which) if is_quantized else operand


MorePeers = Callable[[WorkloadData], dict[str, Rival]]


def measure(
    workload: Workload,
    device: str,
    every_solution: bool = False,
    more_peers: Iterable[MorePeers] = (),
) -> Result:
    operands = WorkloadData(workload, device_name(device))
    rivals = operands.ours(every_solution) | operands.peers()
    for find in more_peers:
        rivals |= find(operands)
    error_of = operands.checker()
    errors = {name: error_of(name, rival.call(0)) for name, rival in rivals.items()}
    timings = {name: Timing(t, errors[name]) for name, t in race(rivals, operands.device).items()}
    flops = 2 * workload.m * workload.n * workload.k * int(np.prod(workload.batch))
    flops *= 4 if operands.peer_type.startswith("complex") else 1
    return Result(str(workload), operands.plans[0].name, flops, timings)


def _is_format(kind: str | Format) -> bool:
    return isinstance(kind, Format) or kind in FORMATS


def _is_integer(kind: str | Format) -> bool:
    return _is_format(kind) and as_format(kind).is_integer


def _sample(operand: Any, index: tuple[Any, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Gives some of an operand's values, and the magnitudes that the error bound counts."""
    is_quantized = isinstance(operand, ag.QuantizedTensor)
    values = _on_host((operand.dequantize("float64") if is_quantized else operand)[index])
    if not is_quantized or not operand.format.offset:
        return values, values
    offsets, _ = _sample(rebuilt(operand, scales=operand.scales() * 0).dequantize("float64"), index)
    return values, np.abs(values - offsets) + np.abs(offsets)


def _on_host(array: Any) -> NDArray[Any]:
    return to_numpy(view(array, "result"))


def _numpy_rival(a: Any, weights: list[Any], c: Any) -> Rival:
    def call(i: int) -> Any:
        d = a @ weights[i]
        return d if c is None else np.add(d, c, out=d)

    return Rival(call, len(weights))


def _torch_rival(a: Any, weights: list[Any], c: Any) -> Rival:
    import torch

    if c is not None:
        return Rival(lambda i: torch.addmm(c, a, weights[i]), len(weights))
    multiply = torch._int_mm if a.dtype == torch.int8 else torch.matmul
    return Rival(lambda i: multiply(a, weights[i]), len(weights))
