"""Arrays beside memory that cannot be touched, so that one byte too far is a crash."""

import ctypes
import mmap

import numpy as np

from anygemm.arrays import NUMPY, View, as_numpy
from anygemm.tensor import QuantizedTensor

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect


def fenced(array, at_end=True):
    """A copy, with the same strides, that ends at such a page or starts at one."""
    if isinstance(array, QuantizedTensor):
        buffer = NUMPY.view(fenced(as_numpy(array._view.owner), at_end))
        return QuantizedTensor(array._matrices, buffer, NUMPY, array.ndim)
    spec = NUMPY.view(array).spec
    low, high = spec.span
    room = -(-(high - low) // PAGE) * PAGE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    start = whole.ctypes.data + PAGE
    assert not any(_protect(ctypes.c_void_p(x), PAGE, 0) for x in (start - PAGE, start + room))
    copy = as_numpy(View(spec, start + room - high if at_end else start - low, whole))
    copy[...] = array
    return copy
