"""Runs LLVM on a kernel: to assembly text, to an object file, or into this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from anygemm.lang.lower import lower
from anygemm.lang.trace import Kernel, Target
from anygemm.lang.versions import check_target

# A child of fork must not inherit LLVM in the middle of a call. Finalizers take this
# lock too, so it is llvmlite's own.
_lock: threading.RLock = llvm.ffi.lib._lock._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def assembly(kernel: Kernel) -> str:
    machine = _machine(kernel.target)
    machine.set_asm_verbosity(kernel.target.triple.startswith("amdgcn"))  # for its resource counts
    with _optimised(kernel, machine) as module:
        return str(machine.emit_assembly(module))


def object_code(kernel: Kernel) -> bytes:
    machine = _machine(kernel.target)
    with _optimised(kernel, machine) as module:
        return bytes(machine.emit_object(module))


class Function:
    """A kernel in this process's memory, for as long as this object lives."""

    def __init__(self, kernel: Kernel) -> None:
        # An engine that compiled the kernel itself would keep its IR and a megabyte of tables.
        nothing = llvm.parse_assembly("", context=llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(nothing, _machine(kernel.target))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(kernel)))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(kernel.name)


def host() -> tuple[str, str, dict[str, bool]]:
    """This machine's triple, CPU name and features."""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    check_target(target.name)
    _initialise()
    placement = {"reloc": "pic", "codemodel": "small"} if target.is_gpu else {"jit": True}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.name, features=target.llvm_features, opt=3, **placement
    )


@contextmanager
def _optimised(kernel: Kernel, machine: Any) -> Iterator[Any]:
    """Closes the module itself. Left in a traceback, it might be collected after its context."""
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with llvm.parse_assembly(header + lower(kernel), context=llvm.create_context()) as module:
        module.verify()
        _optimise(module, machine)
        yield module


def _optimise(module: Any, machine: Any) -> None:
    # Kernels choose their own vectors and unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite never calls this destructor itself, which leaks half a megabyte for each kernel.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
