"""Exact, fast matrix multiplication for any number format, from FP64 down to FP4."""

from anygemm.api import explain, gemm, get_num_threads, grouped_gemm, set_num_threads, solutions
from anygemm.checkpoints import load, save
from anygemm.concatenation import concatenate
from anygemm.formats import (
    FORMATS,
    Format,
    decode,
    e2m1,
    e2m3,
    e3m2,
    e4m3,
    e4m3fnuz,
    e5m2,
    e5m2fnuz,
    e8m0,
    encode,
    int8,
    pack,
    ue4m3,
    ue5m3,
    unpack,
)
from anygemm.layers import moe
from anygemm.runtime.plan import Plan
from anygemm.tensor import QuantizedTensor, quantize

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Format",
    "Plan",
    "QuantizedTensor",
    "concatenate",
    "decode",
    "e2m1",
    "e2m3",
    "e3m2",
    "e4m3",
    "e4m3fnuz",
    "e5m2",
    "e5m2fnuz",
    "e8m0",
    "encode",
    "explain",
    "gemm",
    "get_num_threads",
    "grouped_gemm",
    "int8",
    "load",
    "moe",
    "pack",
    "quantize",
    "save",
    "set_num_threads",
    "solutions",
    "ue4m3",
    "ue5m3",
    "unpack",
]
