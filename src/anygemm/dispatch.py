"""Devices by name: their back ends, their streams, and copies to and from them."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays import NUMPY, Library, Shape, Spec, View, as_numpy, packed_strides, spec_of
from anygemm.backends import rewriting
from anygemm.backends.base import Backend
from anygemm.backends.cpu.backend import CpuBackend
from anygemm.backends.cpu.chip import host
from anygemm.backends.gpu.driver import DeviceMemory, Driver
from anygemm.formats import dtypes
from anygemm.formats.dtypes import DType
from anygemm.problem.gemm import Problem
from anygemm.problem.operand import Packed, packed_spec
from anygemm.runtime.arguments import Bindings
from anygemm.runtime.plan import Launch, Plan


def device_name(device: object) -> str:
    """Gives a device's full name, such as "cuda:0" for "cuda"."""
    name = str(device)
    if re.fullmatch(r"cpu(:0)?", name):
        return "cpu"
    if not re.fullmatch(r"(cuda|hip)(:\d+)?|sim:\w+", name):
        raise ValueError(
            f"device must be 'cpu', 'cuda[:i]', 'hip[:i]' or 'sim:gfx950', not {device!r}"
        )
    return name if ":" in name else f"{name}:0"


@cache
def cpu_backend() -> CpuBackend:
    return CpuBackend(host())


def _driver_module(kind: str) -> Any:
    """A vendor's modules load only when its device is named."""
    vendor = {"cuda": "nvidia", "hip": "amd", "sim": "sim"}[kind]
    return importlib.import_module(f"anygemm.backends.{vendor}.driver")


@cache
def open_device(device: str) -> tuple[Backend, Driver | None, Library]:
    """Gives its back end, its driver, and a library that has arrays there if no other does."""
    kind, _, which = device.partition(":")
    if kind == "cpu":
        return cpu_backend(), None, NUMPY
    backend = _driver_module(kind).open_gpu(which)
    return backend, backend.driver, DeviceMemory(backend.driver, device)


class DeviceContext:
    """A device, and the array library that a call's results belong to."""

    def __init__(self, device: str, library: Library) -> None:
        self.device, self.library = device, library
        self.backend, self.driver, fallback = open_device(device)
        self.memory = library if library.reaches(device) else fallback
        """The library whose allocator and stream are used."""
        self.stream = self.memory.stream_finder(device)

    def empty(self, shape: Shape, dtype: DType) -> View:
        return self.memory.view(self.memory.allocator(shape, dtype, self.device)())

    def plans(self, problem: Problem) -> Iterator[Plan]:
        found = [Plan("nothing", "the result is empty", ())] if problem.is_empty else None
        for plan in found or rewriting.solutions(self.backend, problem):
            yield replace(plan, problem=str(problem), device=self.device)

    def runner(self, plan: Plan, others: Sequence[Library] = ()) -> Callable[[Bindings], None]:
        """Compiles a plan. The libraries in `others` own some of its operands."""
        launchers = [self.backend.launcher(launch) for launch in plan.launches if launch.blocks]
        memory, driver, find_stream = self.memory, self.driver, self.stream
        allocate = plan.workspace and memory.allocator((plan.workspace,), dtypes.uint8, self.device)
        strangers = [x for x in set(others) if x is not memory and not x.waits and driver]

        def run(given: Bindings) -> None:
            if allocate:
                given["workspace_owner"] = workspace = allocate()
                given["workspace"] = memory.pointer(workspace)
            stream = find_stream()
            for start in launchers:
                start(given, stream)

        def run_in_order(given: Bindings) -> None:
            assert driver is not None
            theirs = [library.stream_finder(self.device)() for library in strangers]
            for stream in theirs:
                driver.order(stream, find_stream())
            run(given)
            for stream in theirs:
                driver.order(find_stream(), stream)
            if memory.waits:
                driver.wait(find_stream())

        return run_in_order if driver and (strangers or memory.waits) else run

    def run(self, launches: Sequence[Launch], **views: View) -> None:
        """Runs launches once, on arrays that are named as their operands' bases are."""
        libraries = [view.spec.library for view in views.values()]
        run = self.runner(Plan("conversion", "", tuple(launches)), libraries)
        run({name: view.pointer for name, view in views.items()})

    def arrival(self, spec: Spec) -> Spec:
        """Tells what `bring` makes of an array: compact, with its axes in the same order."""
        if spec.device == self.device:
            return spec
        if spec.packed:
            stored = spec.packed.stored
            moved = Packed.new(self.backend.layout(stored.layout.format), stored.shape, stored.base)
            moved = moved.mT if spec.packed.transposed else moved
            return packed_spec(moved, len(spec.shape), self.device, spec.library)
        order = sorted(range(len(spec.shape)), key=lambda axis: -abs(spec.strides[axis]))
        held = tuple(spec.shape[axis] if spec.strides[axis] else 1 for axis in order)
        strides = dict(zip(order, packed_strides(held, spec.dtype.itemsize), strict=True))
        kept = tuple(strides[axis] * bool(stride) for axis, stride in enumerate(spec.strides))
        return spec_of(spec.dtype, spec.shape, kept, self.device, self.memory)

    def bring(self, view: View) -> View:
        """Copies an array here, if it is elsewhere."""
        if view.spec.device == self.device:
            return view
        spec = self.arrival(view.spec)
        staged = np.empty(spec.span[1], np.uint8)
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        as_numpy(View(spec, staged.ctypes.data, staged))[distinct] = to_numpy(view)[distinct]
        held = self.empty(staged.shape, dtypes.uint8)
        if self.driver is None:
            as_numpy(held)[...] = staged
        elif staged.size:
            self.driver.upload(held.pointer, staged.ctypes.data, staged.size, self.stream())
        return View(spec, held.pointer, held.owner)

    def deliver(self, result: View, to_host: bool = False) -> Any:
        """Hands over a result as its library's array: here if that can be, else on the host."""
        if self.memory is self.library and not to_host:
            return result if isinstance(self.library, DeviceMemory) else result.owner
        library = self.library if self.library.reaches("cpu") else NUMPY
        array = library.allocator(result.spec.shape, result.spec.dtype, "cpu")()
        as_numpy(library.view(array))[...] = to_numpy(result)
        return array


context_for = lru_cache(maxsize=None)(DeviceContext)


def to_numpy(view: View) -> NDArray[Any]:
    """Copies an array to the host, unless it is there."""
    spec = view.spec
    context = context_for(spec.device, spec.library)
    if context.driver is None:
        return as_numpy(view)
    low, high = spec.span
    staged = np.empty(high - low, np.uint8)
    if staged.size:
        context.driver.download(
            staged.ctypes.data, view.pointer + low, staged.size, context.stream()
        )
    return as_numpy(View(spec, staged.ctypes.data - low, staged))


def gpus() -> list[str]:
    """Names the real GPUs that this process can use."""
    kinds = ("cuda", "hip")
    return [f"{kind}:{i}" for kind in kinds for i in range(_driver_module(kind).device_count())]
