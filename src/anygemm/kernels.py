"""Runs kernels that users write in the kernel language. Provisional, like the language."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import Any

import numpy as np

from anygemm.arrays import NUMPY, View, as_numpy, view
from anygemm.backends.gpu.backend import GpuBackend
from anygemm.backends.sim.machine import SimulationError
from anygemm.dispatch import context_for, device_name, open_device, to_numpy
from anygemm.lang import Kernel, Target, Type
from anygemm.lang.lower import lower
from anygemm.runtime.plan import KernelKey, Launch, Plan

__all__ = ["SimulationError", "launch", "target_of"]

_LOADED: weakref.WeakValueDictionary[tuple[Any, ...], Kernel] = weakref.WeakValueDictionary()


def target_of(device: str) -> Target:
    """What to trace a kernel for, to run it on this GPU."""
    backend = open_device(device_name(device))[0]
    if not isinstance(backend, GpuBackend):
        raise ValueError(f"device must be a GPU or a simulated one, not {device!r}")
    return backend.gpu.target


def launch(kernel: Kernel, blocks: int, device: str, /, **arguments: Any) -> None:
    """Arguments go by name. Arrays must be contiguous; host ones are copied there and back."""
    if kernel.target != target_of(device):
        raise ValueError(
            f"the kernel is for {kernel.target.name}, but {device} is {target_of(device).name}"
        )
    if arguments.keys() != kernel.arguments.keys():
        raise TypeError(f"{kernel.name} takes {sorted(kernel.arguments)}, not {sorted(arguments)}")
    addresses = [name for name, given in kernel.arguments.items() if given.register.type.is_address]
    arrays = {name: _contiguous(view(arguments[name], name), name) for name in addresses}
    context = context_for(
        device_name(device), next((x.spec.library for x in arrays.values()), NUMPY)
    )
    for name, array in arrays.items():
        if array.spec.device not in ("cpu", context.device):
            raise ValueError(f"{name} is on {array.spec.device}, not {context.device}; move it")
        _check_type(array, name, kernel.arguments[name].pointees)
    if not device.startswith("sim"):  # the simulator reports this very trace's lines
        kernel = _first_alike(kernel)
    moved = {name: context.bring(array) for name, array in arrays.items()}
    only = Launch(
        KernelKey(_itself, (kernel,)), blocks, arguments | {n: x.pointer for n, x in moved.items()}
    )
    libraries = [array.spec.library for array in moved.values()]
    context.runner(Plan(kernel.name, "", (only,)), libraries)({})
    for name, array in arrays.items():
        if moved[name] is not array and array.spec.library.is_writable(array.owner):
            np.copyto(as_numpy(array), to_numpy(moved[name]))


@lru_cache(maxsize=256)
def _first_alike(kernel: Kernel) -> Kernel:
    """Finds an equal kernel, so that one that is traced anew is not loaded anew."""
    launch_facts = kernel.target, kernel.threads, kernel.shared_bytes, *kernel.arguments
    return _LOADED.setdefault((lower(kernel), *launch_facts), kernel)


def _itself(kernel: Kernel) -> Kernel:
    return kernel


def _check_type(array: View, name: str, pointees: frozenset[Type]) -> None:
    """FP8 codes count as bytes, and a stream of packed bytes may be read by unsigned words."""
    dtype = array.spec.dtype
    held = np.dtype(np.uint8) if dtype.name.startswith("float") and dtype.itemsize == 1 else dtype
    is_stream = held == np.uint8 and any(type.kind == "uint" for type in pointees)
    if pointees and not is_stream and held not in [type.dtype for type in pointees]:
        wanted = " or ".join(sorted(str(type.dtype) for type in pointees))
        raise TypeError(f"{name} is {dtype}, but its pointer is to {wanted}; convert or view it")


def _contiguous(array: View, name: str) -> View:
    spec = array.spec
    if spec.span != (0, int(np.prod(spec.shape)) * spec.dtype.itemsize):
        raise ValueError(f"{name} is not contiguous; pass a copy")
    return array
