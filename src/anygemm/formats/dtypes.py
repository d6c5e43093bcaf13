"""The types that a dense matrix may have."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from anygemm.formats import types

DType = np.dtype[Any]

float64: DType = np.dtype(np.float64)
float32: DType = np.dtype(np.float32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)
int8: DType = np.dtype(np.int8)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)

FP8: dict[DType, types.NumberType] = {
    np.dtype(ml_dtypes.float8_e4m3fn): types.e4m3,
    np.dtype(ml_dtypes.float8_e5m2): types.e5m2,
    np.dtype(ml_dtypes.float8_e4m3fnuz): types.e4m3fnuz,
    np.dtype(ml_dtypes.float8_e5m2fnuz): types.e5m2fnuz,
}
HALVES = (bfloat16, float16)
FLOATS = (float64, float32, *HALVES, *FP8)
COMPLEX = (complex64, complex128)
DOUBLES = (float64, complex128)

_SHORT_NAMES = {number.name: dtype for dtype, number in FP8.items()}


def as_dtype(dtype: object, name: str) -> DType:
    """Gives the NumPy dtype for a name, or for another array library's dtype."""
    if type(dtype).__module__ == "torch":
        return _from_torch(dtype, name)
    if isinstance(dtype, str) and dtype in _SHORT_NAMES:
        return _SHORT_NAMES[dtype]
    try:
        found: DType = np.dtype(dtype)  # type: ignore[call-overload]
    except TypeError:
        raise TypeError(f"{name} is {dtype!r}, which is not a type; try 'float32'") from None
    return found


@cache
def _from_torch(dtype: object, name: str) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."), name)


def listed(dtypes: tuple[DType, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)
