"""Any library's array as a pointer, a type, a shape, strides and a device; and back."""

from __future__ import annotations

import ctypes
import importlib
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.dtypes import DType, as_dtype

Shape = tuple[int, ...]

VECTOR_BYTES = 16
"""The widest access that a GPU thread makes, and so the alignment that matters."""


@dataclass(eq=False, slots=True)
class Spec:
    """All that planning may know of an array. Repeated calls get the same object."""

    dtype: DType
    shape: Shape
    strides: Shape
    """They are in bytes."""
    device: str
    library: Library
    aligned: bool = True
    needs_gradient: bool = False
    packed: Any = None
    """A quantized tensor has its `Packed` matrices here, and no strides."""

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that it may touch, counted from its pointer."""
        if 0 in self.shape:
            return 0, 0
        ends = [0, self.dtype.itemsize]
        for n, stride in zip(self.shape, self.strides):  # noqa: B905  (it would be slower)
            ends[stride > 0] += (n - 1) * stride
        return ends[0], ends[1]


class View(NamedTuple):
    spec: Spec
    pointer: int
    owner: Any
    """Keeps the memory alive."""


# These spare a small product a third of its time: `View(...)` runs Python code, and so does
# `array.ctypes.data`. That pointer is the first field of an array object, in NumPy's stable ABI.
_new = tuple.__new__
_word_at, _DATA_FIELD = ctypes.c_size_t.from_address, object.__basicsize__

spec_of = lru_cache(maxsize=8192)(Spec)


def packed_strides(shape: Shape, itemsize: int) -> Shape:
    """Gives the strides of a row-major array."""
    strides = [itemsize]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * extent)
    return tuple(strides[: len(shape)][::-1])


class Library(ABC):
    name: str
    mutable = True
    waits = False
    """Whether it has no stream to order work on, so that a call must wait for its result."""

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        """Makes row-major arrays whose contents are to be overwritten."""

    @abstractmethod
    def reaches(self, device: str) -> bool: ...

    def pointer(self, array: Any) -> int:
        return self.view(array).pointer

    def stream_finder(self, device: str) -> Callable[[], int]:
        """Gives the caller's current stream; on the CPU, a library whose threads it uses, or 0."""
        return int

    def is_writable(self, array: Any) -> bool:
        return self.mutable

    def note_written(self, array: Any) -> None:  # noqa: B027
        """Tells the library that an array of the caller's has changed."""


class NumPy(Library):
    name = "numpy"

    def view(self, array: Any) -> View:
        dtype = array.dtype
        if not dtype.isnative:
            return self.view(array.astype(dtype.newbyteorder()))
        if dtype.hasobject:
            raise TypeError(f"is {dtype}; convert it to a type of numbers")
        spec = spec_of(dtype, array.shape, array.strides, "cpu", self)
        return _new(View, (spec, _word_at(id(array) + _DATA_FIELD).value, array))

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        return partial(np.empty, shape, dtype)

    def reaches(self, device: str) -> bool:
        return device == "cpu"

    def pointer(self, array: Any) -> int:
        return _word_at(id(array) + _DATA_FIELD).value

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)


class Torch(Library):
    name = "torch"
    pointer = operator.methodcaller("data_ptr")  # type: ignore[assignment]

    def view(self, array: Any) -> View:
        torch = sys.modules["torch"]
        if is_traced(torch):
            raise TypeError(_TRACED)
        kind, plain = type(array), torch.Tensor
        if kind is not plain and kind.__torch_dispatch__ is not plain.__torch_dispatch__:
            raise TypeError(
                f"is a {kind.__name__}, whose memory does not hold its values; pass a "
                "plain tensor, such as its to_local(), full_tensor() or dequantize()"
            )
        if torch.autograd.forward_ad._current_level >= 0 and has_tangent(array):
            raise TypeError("has a tangent, and anygemm has no forward-mode gradients")
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        try:
            pointer, storage = array.data_ptr(), array.untyped_storage()
            start = storage.data_ptr() if pointer else 0
            facts = array.dtype, array.shape, array.stride(), array.device
        except RuntimeError as error:
            raise TypeError(
                f"is not a plain strided tensor, or is inside a torch.func transform ({error})"
            ) from None
        spec, reach = _torch_spec(*facts, not pointer % VECTOR_BYTES, array.requires_grad)
        if reach and (not start or pointer + reach > start + storage.nbytes()):
            raise TypeError("has no memory for its values; was its storage freed or resized?")
        return _new(View, (spec, pointer, array))

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        # Given one by one, the sizes are parsed faster.
        return partial(_torch_empty(dtype, device), *(shape or ((),)))

    def reaches(self, device: str) -> bool:
        if device == "cpu":
            return True
        return device.startswith(_torch_gpu()) and sys.modules["torch"].cuda.is_available()

    def stream_finder(self, device: str) -> Callable[[], int]:
        if device == "cpu":
            return partial(int, ctypes.CDLL(sys.modules["torch"]._C.__file__)._handle)
        # The public call builds a Stream object, which takes longer than our launch.
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, _index(device))

    def note_written(self, array: Any) -> None:
        sys.modules["torch"].autograd.graph.increment_version(array)


class CuPy(Library):
    name = "cupy"

    def view(self, array: Any) -> View:
        pointer, device = array.data.ptr, f"{_cupy_gpu()}:{array.device.id}"
        aligned = not pointer % VECTOR_BYTES
        spec = spec_of(array.dtype, array.shape, array.strides, device, self, aligned)
        return View(spec, pointer, array)

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        cupy = sys.modules["cupy"]

        def allocate() -> Any:
            with cupy.cuda.Device(_index(device)):
                return cupy.empty(shape, dtype)

        return allocate

    def reaches(self, device: str) -> bool:
        return device.startswith(_cupy_gpu())

    def stream_finder(self, device: str) -> Callable[[], int]:
        return lambda: int(sys.modules["cupy"].cuda.get_current_stream(_index(device)).ptr)


class Jax(Library):
    name = "jax"
    mutable = False
    waits = True

    def view(self, array: Any) -> View:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError("is being traced by JAX; call anygemm outside jit, grad and vmap")
        place, *others = array.devices()
        if others or place.platform not in ("cpu", "gpu"):
            raise TypeError("must be on one CPU or GPU; use jax.device_put")
        device = "cpu" if place.platform == "cpu" else f"{_jax_gpu()}:{place.local_hardware_id}"
        pointer = array.block_until_ready().unsafe_buffer_pointer()
        layout = array.format.layout
        if layout.tiling:
            raise TypeError(f"has the tiled layout {layout}; give it a plain one")
        order = layout.major_to_minor
        steps = packed_strides(tuple(array.shape[axis] for axis in order), array.dtype.itemsize)
        strides = tuple(steps[order.index(axis)] for axis in range(array.ndim))
        aligned = not pointer % VECTOR_BYTES
        return View(
            spec_of(array.dtype, array.shape, strides, device, self, aligned), pointer, array
        )

    def allocator(self, shape: Shape, dtype: DType, device: str) -> Callable[[], Any]:
        jax = sys.modules["jax"]
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"JAX makes no {dtype} arrays unless jax_enable_x64 is set")
        place = jax.devices("cpu")[0] if device == "cpu" else jax.devices("gpu")[_index(device)]
        return partial(jax.numpy.zeros, shape, dtype, device=place)

    def reaches(self, device: str) -> bool:
        has_gpu = sys.modules["jax"].default_backend() == "gpu"
        return device == "cpu" or (has_gpu and device.startswith(_jax_gpu()))


NUMPY, TORCH, CUPY, JAX = NumPy(), Torch(), CuPy(), Jax()


def library_named(name: str) -> Library:
    if name not in (library.name for library in (TORCH, CUPY, JAX)):
        return NUMPY
    importlib.import_module(name)
    return next(library for library in (TORCH, CUPY, JAX) if library.name == name)


def view(array: Any, name: str) -> View:
    """Describes any library's array. Errors start with `name`."""
    try:
        return _viewer(type(array))(array)  # type: ignore[arg-type]
    except TypeError as error:
        raise TypeError(f"{name} {error}") from None


def as_numpy(host: View) -> NDArray[Any]:
    """Gives a NumPy array over the same memory."""
    spec = host.spec
    interface = {
        "version": 3,
        "data": (host.pointer, False),
        "typestr": f"|V{spec.dtype.itemsize}",
        "shape": spec.shape,
        "strides": spec.strides,
    }
    if 0 in spec.shape:
        return np.empty(spec.shape, spec.dtype)
    return np.asarray(_Memory(interface, host.owner)).view(spec.dtype)


def to_torch(array: NDArray[Any], device: str = "cpu") -> Any:
    """On the CPU, it is the same memory. PyTorch takes none of ml_dtypes' types by itself."""
    torch = importlib.import_module("torch")
    bits = torch.from_numpy(array if array.itemsize > 2 else array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device.replace("hip", "cuda"))


def records_gradients() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


def has_tangent(tensor: Any) -> bool:
    """Whether forward-mode differentiation is following this PyTorch tensor."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_traced(torch: Any) -> bool:
    """Whether PyTorch is recording its operations, or faking them. It cannot see our kernels."""
    state = torch._C
    if state._is_tracing():
        return True
    if not (state._len_torch_dispatch_stack() or state._is_torch_function_mode_enabled()):
        return False
    proxies = importlib.import_module("torch.fx.experimental.proxy_tensor").get_proxy_mode()
    return bool(proxies or state._get_dispatch_mode(state._TorchDispatchModeKey.FAKE))


def check_eager(library: Library) -> None:
    """Refuses to work behind PyTorch's back, for a call that views none of its tensors."""
    if library is TORCH and is_traced(sys.modules["torch"]):
        raise TypeError(f"the result {_TRACED}")


_TRACED = (
    "is being traced or faked by PyTorch, which would leave this call out; "
    "anygemm.torch.Linear can be traced"
)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self.owner = interface, owner


@lru_cache(maxsize=256)
def _viewer(kind: type) -> Callable[[Any], View]:
    if kind is View:
        return lambda array: array
    if issubclass(kind, np.ma.MaskedArray):
        raise TypeError("is a masked array; choose what the mask means with .filled()")
    if issubclass(kind, np.ndarray):
        return NUMPY.view
    if issubclass(kind, np.generic | list | tuple | int | float | complex):
        return lambda array: NUMPY.view(np.asarray(array))
    roots = {base.__module__.partition(".")[0] for base in kind.__mro__}
    for root, library in (("torch", TORCH), ("cupy", CUPY), ("jax", JAX), ("jaxlib", JAX)):
        if root in roots and hasattr(kind, "shape"):
            return library.view
    raise TypeError(f"must be a NumPy, PyTorch, CuPy or JAX array, not {kind.__name__}")


@lru_cache(maxsize=8192)
def _torch_spec(
    torch_dtype: Any, shape: Shape, strides: Shape, place: Any, aligned: bool, needs_gradient: bool
) -> tuple[Spec, int]:
    """Gives a tensor's spec, and how many bytes it reaches past its pointer."""
    dtype, device = _torch_names(torch_dtype, place)
    in_bytes = tuple(map(dtype.itemsize.__mul__, strides))
    spec = Spec(dtype, tuple(shape), in_bytes, device, TORCH, aligned, needs_gradient)
    return spec, spec.span[1]


@cache
def _torch_names(dtype: Any, place: Any) -> tuple[DType, str]:
    if place.type not in ("cpu", "cuda"):
        raise TypeError(f"is on {place}; move it to the CPU or a GPU")
    device = "cpu" if place.type == "cpu" else f"{_torch_gpu()}:{place.index}"
    return as_dtype(dtype, "has a dtype that"), device


@cache
def _torch_empty(dtype: DType, device: str) -> Callable[..., Any]:
    torch = sys.modules["torch"]
    place = torch.device(device.replace("hip", "cuda"))
    return partial(torch.empty, dtype=getattr(torch, dtype.name), device=place)


def _torch_gpu() -> str:
    """ROCm's PyTorch calls its GPUs "cuda" too."""
    return "hip" if sys.modules["torch"].version.hip else "cuda"


def _cupy_gpu() -> str:
    return "hip" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda"


def _jax_gpu() -> str:
    """JAX calls both vendors' platforms "gpu"."""
    client = sys.modules["jax"].devices("gpu")[0].client
    return "hip" if "rocm" in client.platform_version.lower() else "cuda"


def _index(device: str) -> int:
    return int(device.partition(":")[2])
