"""The facts about a CPU that its kernels depend on."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass

from anygemm.lang import Target, Type, llvm

_X86_LEVELS = {
    "baseline": (),
    "avx2": ("avx2", "fma", "f16c"),
    "avx512": ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl"),
}


@dataclass(frozen=True)
class Cpu:
    name: str
    target: Target
    vector_bytes: int
    registers: int

    def lanes(self, type: Type) -> int:
        return self.vector_bytes // type.size


def host() -> Cpu:
    """`ANYGEMM_X86` caps the instruction set, so that one machine can test the narrower ones."""
    triple, name, features = llvm.host()
    if not triple.startswith("x86_64"):
        if triple.startswith(("aarch64", "arm64")):
            # NumPy asks the kernel. LLVM reads /proc/cpuinfo, which an emulator does not fill in.
            found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
            return neon(triple, name, dots=found["ASIMDDP"])
        return Cpu("baseline", Target(triple, name), 16, 32)

    cap = os.environ.get("ANYGEMM_X86") or "avx512"
    if cap not in _X86_LEVELS:
        raise ValueError(f"ANYGEMM_X86 must be one of {', '.join(_X86_LEVELS)}, not {cap!r}")
    usable = [level for level, needs in _X86_LEVELS.items() if all(map(features.get, needs))]
    if cap in usable[:-1]:
        return x86(cap, triple)
    flags = ",".join(f"{'+' if present else '-'}{feature}" for feature, present in features.items())
    return x86(usable[-1], triple, name, flags)


def neon(triple: str, name: str, dots: bool) -> Cpu:
    features = frozenset({"neon", "f16", *["dotprod"] * dots})
    # A core's name implies SVE and SME to LLVM, even where the system has them off.
    flags = f"{'+' if dots else '-'}dotprod,-sve,-sme"
    return Cpu("neon", Target(triple, name, flags, features), 16, 32)


def x86(level: str, triple: str, name: str = "", llvm_features: str = "") -> Cpu:
    generic, vector_bytes, registers = {
        "baseline": ("x86-64", 16, 16),
        "avx2": ("x86-64-v3", 32, 16),
        "avx512": ("x86-64-v4", 64, 32),
    }[level]
    # No "bf16": the x86 conversion flushes subnormals.
    features = {"x86", *_X86_LEVELS[level], *(("f16",) if level != "baseline" else ())}
    if ("+avx512vnni" if level == "avx512" else "+avxvnni") in llvm_features.split(","):
        features.add("vnni")
    target = Target(triple, name or generic, llvm_features, frozenset(features))
    return Cpu(level, target, vector_bytes, registers)
