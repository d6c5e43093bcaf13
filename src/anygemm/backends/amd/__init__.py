"""AMD GPUs. The names here are the instructions, for use in the kernel language."""

from anygemm.backends.amd.isa.buffers import Buffer, descriptor, wait_for_loads
from anygemm.backends.amd.isa.lanes import dot2, dpp8, dpp8_dot, widen
from anygemm.backends.amd.isa.matrix import Matrix, mfma, scaled_mfma, scaled_wmma, wmma
from anygemm.backends.amd.isa.targets import TARGETS, target

__all__ = [
    "TARGETS",
    "Buffer",
    "Matrix",
    "descriptor",
    "dot2",
    "dpp8",
    "dpp8_dot",
    "mfma",
    "scaled_mfma",
    "scaled_wmma",
    "target",
    "wait_for_loads",
    "widen",
    "wmma",
]
