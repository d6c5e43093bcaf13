"""Quantized tensors, and the calls that make them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anygemm.arrays import NUMPY, TORCH, Library, Shape, Spec, View, as_numpy, library_named, view
from anygemm.backends import conversions
from anygemm.caching import cached_property
from anygemm.dispatch import DeviceContext, context_for, device_name, to_numpy
from anygemm.formats import Format, as_format, blocks, dtypes, packed_length
from anygemm.formats.dtypes import DType, as_dtype, listed
from anygemm.problem.describe import check_extents
from anygemm.problem.layout import Exponents
from anygemm.problem.operand import Dense, Packed, PackedSpec, Slot, packed_spec_of
from anygemm.runtime.plan import Given

_QUANTIZABLE = (*dtypes.FLOATS, dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.int64)


class PackedView(NamedTuple):
    spec: PackedSpec
    pointer: int
    owner: View


class QuantizedTensor:
    """Codes and scales in a layout that suits their device. It never changes."""

    __array_ufunc__ = None
    requires_grad = False

    def __init__(self, matrices: Packed, buffer: View, library: Library, is_vector: bool) -> None:
        """Private: use `quantize`, `from_codes` or `from_packed`."""
        if buffer.spec.device == "cpu" and matrices.exponents is None:
            matrices = replace(matrices, exponents=_host_exponents(buffer))
        spec = packed_spec_of(matrices, is_vector, buffer.spec.device, library)
        self._view = PackedView(spec, buffer.pointer, buffer)

    def __repr__(self) -> str:
        return f"QuantizedTensor(shape={self.shape}, format={self.format}, device={self.device!r})"

    @property
    def shape(self) -> Shape:
        return self._view.spec.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> Format:
        return self._matrices.layout.format

    @property
    def device(self) -> str:
        return self._view.spec.device

    @property
    def dtype(self) -> Any:
        """What `dequantize` gives by default: its library's float32."""
        return sys.modules["torch"].float32 if self._library is TORCH else dtypes.float32

    @property
    def axis(self) -> int:
        """The one along which a block's length runs: -1, or -2 once transposed."""
        return -2 if self._matrices.transposed else -1

    @property
    def nbytes(self) -> int:
        return self._matrices.nbytes

    @cached_property
    def T(self) -> QuantizedTensor:
        if self.ndim > 2:
            raise ValueError("T would reverse the batch axes too; mT transposes each matrix")
        return self._seen_as(self._matrices) if self.ndim == 1 else self.mT

    @cached_property
    def mT(self) -> QuantizedTensor:
        if self.ndim == 1:
            raise ValueError("mT needs at least two axes")
        return self._seen_as(self._matrices.mT)

    def __len__(self) -> int:
        return self.shape[0]

    def __matmul__(self, other: Any) -> Any:
        return _gemm()(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _gemm()(other, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any, options: Any = None
    ) -> Any:
        """For modules that use a layer's weight themselves."""
        if function.__name__ == "matmul" and not options:
            return _gemm()(*arguments)
        if function.__name__ != "linear":
            return NotImplemented
        named = dict(zip(("input", "weight", "bias"), arguments, strict=False)) | (options or {})
        return _gemm()(named["input"], named["weight"].T, named.get("bias"))

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("a QuantizedTensor does not expand by itself; call dequantize()")

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (*self._host_parts(), self.device, self._library.name)

    def __deepcopy__(self, memo: Any) -> QuantizedTensor:
        return self

    def dequantize(self, dtype: Any = np.float32) -> Any:
        """Each value, rounded once."""
        dtype = as_dtype(dtype, "dtype")
        if dtype not in dtypes.FLOATS:
            raise TypeError(f"dtype is {dtype}; choose one of {listed(dtypes.FLOATS)}")
        return self._context.deliver(self._read(conversions.dequantize, self.shape, dtype))

    def codes(self) -> Any:
        """A byte for each element."""
        return self._context.deliver(self._codes())

    def packed(self) -> Any:
        """The codes as `pack` gives them."""
        bits = self.format.element.bits
        return self._context.deliver(
            _repacked(self._context, self._codes(), (8, bits), self.shape[-1])
        )

    def scales(self) -> Any:
        """Bytes or float32s, one for each block."""
        return self._context.deliver(self._scales())

    @property
    def tensor_scale(self) -> Any:
        """A float32 for each matrix; None if the format has none."""
        held = self._tensor_scale()
        return None if held is None else self._context.deliver(held)

    def to(self, device: Any) -> QuantizedTensor:
        """The same values, laid out for another device."""
        context = context_for(device_name(device), self._library)
        if context.device == self.device:
            return self
        parts = [part and context.bring(part) for part in self._parts()]
        return _assemble(context, *parts, format=self.format, axis=self.axis)

    def __getitem__(self, index: Any) -> QuantizedTensor:
        """By integers and slices. Whole matrices are shared; parts of them are copied."""
        *batch, rows, columns = _full_index(index, self.shape, self._matrices.shape)
        matrices = self._matrices
        sides = [_as_range(pick, n) for pick, n in zip(batch, matrices.batch, strict=True)]
        offset = sum(side.start * s for side, s in zip(sides, matrices.strides, strict=False))
        kept = [axis for axis, pick in enumerate(batch) if isinstance(pick, slice)]
        matrices = replace(matrices, offset=matrices.offset + offset).with_batch(
            [len(sides[axis]) for axis in kept],
            [sides[axis].step * matrices.strides[axis] for axis in kept],
        )
        return self._seen_as(matrices)._cut(rows, columns)

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any,
        format: str | Format,
        tensor_scale: Any = None,
        *,
        axis: int = -1,
    ) -> QuantizedTensor:
        """The inverse of `codes`, `scales` and `tensor_scale`. It is made where `codes` is."""
        format = as_format(format)
        held = _as_bytes(view(codes, "codes"), "codes", format.element.bits)
        return _assemble_checked(held, held.spec.library, scales, tensor_scale, format, axis)

    @classmethod
    def from_packed(
        cls,
        data: Any,
        scales: Any,
        format: str | Format,
        shape: Shape,
        tensor_scale: Any = None,
        *,
        axis: int = -1,
    ) -> QuantizedTensor:
        """As `from_codes`, for what `packed` gives."""
        format, shape = as_format(format), tuple(map(operator.index, shape))
        held, bits = _as_bytes(view(data, "data"), "data", 8), format.element.bits
        if not shape or min(shape) < 0:
            raise ValueError(f"shape must have at least one axis and none negative, not {shape}")
        expected = (*shape[:-1], packed_length(shape[-1], bits))
        if held.spec.shape != expected:
            raise ValueError(
                f"data is {held.spec.shape}, but {format} of {shape} packs to {expected}"
            )
        check_extents(shape, "shape")
        codes = _repacked(
            context_for(held.spec.device, held.spec.library), held, (bits, 8), shape[-1]
        )
        return _assemble_checked(codes, held.spec.library, scales, tensor_scale, format, axis)

    @property
    def _matrices(self) -> Packed:
        return self._view.spec.matrices

    @property
    def _library(self) -> Library:
        return self._view.spec.library

    @property
    def _context(self) -> DeviceContext:
        return context_for(self.device, self._library)

    def _seen_as(self, matrices: Packed) -> QuantizedTensor:
        return QuantizedTensor(matrices, self._view.owner, self._library, self.ndim == 1)

    def _read(self, conversion: Callable[..., Any], shape: Shape, dtype: DType) -> View:
        result = self._context.empty(shape, dtype)
        step = conversion(self._context.backend, self._matrices, _matrices_of(result.spec, Slot.D))
        self._context.run(conversions.plan([step]), b=self._view.owner, d=result)
        return result

    def _codes(self) -> View:
        return self._read(conversions.codes, self.shape, dtypes.uint8)

    def _scales(self) -> View:
        grid = _grid(self.format, self.shape, self.axis)
        return self._read(conversions.scales, grid, self.format.scale_dtype)

    def _tensor_scale(self) -> View | None:
        if not self.format.tensor_scale:
            return None
        result = self._context.empty(self._matrices.batch, dtypes.float32)
        target = Dense.of(result.spec, Slot.D).with_axis(-1).with_axis(-1)
        step = conversions.copy(
            self._context.backend, conversions.tensor_scales(self._matrices), target
        )
        self._context.run(conversions.plan([step]), b=self._view.owner, d=result)
        return result

    def _parts(self) -> tuple[Any, Any, Any]:
        return self._codes(), self._scales(), self._tensor_scale()

    def _host_parts(self) -> tuple[Any, ...]:
        packed = _repacked(
            self._context, self._codes(), (8, self.format.element.bits), self.shape[-1]
        )
        parts = (packed, self._scales(), self._tensor_scale())
        data, scales, outer = (part and to_numpy(part).copy() for part in parts)
        return data, scales, self.format, self.shape, outer, self.axis

    def _cut(self, rows: int | slice, columns: int | slice) -> QuantizedTensor:
        matrices, format = self._matrices, self.format
        sides = [
            _as_range(pick, n) for pick, n in zip((rows, columns), matrices.shape[-2:], strict=True)
        ]
        dropped = [axis for axis, pick in ((-2, rows), (-1, columns)) if isinstance(pick, int)]
        if not dropped and sides == [range(n) for n in matrices.shape[-2:]]:
            return self
        if dropped and (matrices.batch or self.axis in dropped):
            raise IndexError(
                "an integer may pick a batch entry, or one line of blocks from a single matrix; "
                "use a slice, or dequantize() first"
            )
        block = (format.block_rows, format.block_length)[:: -1 if matrices.transposed else 1]
        picks = [_blocks_of(side, length) for side, length in zip(sides, block, strict=True)]
        codes, scales, outer = self._parts()
        parts = (_sliced(codes, sides, dropped), _sliced(scales, picks, dropped), outer)
        return _assemble(self._context, *parts, format=format, axis=-1 if dropped else self.axis)


def quantize(
    x: Any, format: str | Format, *, axis: int = -1, rule: str | None = None
) -> QuantizedTensor:
    """`x` in a block-scaled format, on its own device. Blocks run along `axis`."""
    source = view(x, "x")
    matrices, allocate, run, context = _quantizer(source.spec, as_format(format), axis, rule)
    buffer = context.memory.view(allocate())
    run((source.pointer, buffer.pointer, *_OTHER_SLOTS))
    return QuantizedTensor(matrices, buffer, context.library, len(source.spec.shape) == 1)


_OTHER_SLOTS = (0,) * (len(Slot) - 2)


@lru_cache(maxsize=1024)
def _quantizer(
    spec: Spec, format: Format, axis: int, rule: str | None
) -> tuple[Packed, Callable[[], Any], Callable[[Given], None], DeviceContext]:
    if spec.dtype not in _QUANTIZABLE:
        raise TypeError(f"x is {spec.dtype}; convert it to one of {listed(_QUANTIZABLE)}")
    context = context_for(spec.device, spec.library)
    matrices = _new_matrices(context, format, spec.shape, axis, "x")
    rule = blocks.check_rule(format, rule)
    plan = conversions.quantize(context.backend, _matrices_of(spec, Slot.A), matrices, rule)
    allocate = context.memory.allocator((matrices.nbytes,), dtypes.uint8, context.device)
    return matrices, allocate, context.runner(plan), context


def in_library(tensor: QuantizedTensor, library: Library, device: str) -> QuantizedTensor:
    """Its memory is shared if it is there already, and so may be another library's."""
    return QuantizedTensor(tensor._matrices, tensor._view.owner, library, tensor.ndim == 1).to(
        device
    )


def forget_plans() -> None:
    _quantizer.cache_clear()


def _gemm() -> Callable[..., Any]:
    """Looked up late, since the module that has it comes after this one."""
    return sys.modules["anygemm"].gemm  # type: ignore[no-any-return]


def _new_matrices(
    context: DeviceContext, format: Format, shape: Shape, axis: int, name: str
) -> Packed:
    if not shape:
        raise ValueError(f"{name} is a scalar; give it at least one axis")
    check_extents(shape, name)
    if axis not in (*range(-len(shape), 0)[-2:], *range(len(shape))[-2:]):
        raise ValueError(f"axis must be one of the last two of {name}'s {len(shape)}, not {axis}")
    layout, full = context.backend.layout(format), (1, *shape) if len(shape) == 1 else shape
    if axis % len(shape) == len(shape) - 1:
        return Packed.new(layout, full, Slot.B)
    return Packed.new(layout, (*full[:-2], full[-1], full[-2]), Slot.B).mT


def _grid(format: Format, shape: Shape, axis: int) -> Shape:
    if axis % len(shape) == len(shape) - 1:
        return format.scales_shape(shape)
    *batch, columns, rows = format.scales_shape((*shape[:-2], shape[-1], shape[-2]))
    return (*batch, rows, columns)


def _matrices_of(spec: Spec, slot: Slot) -> Dense:
    dense = Dense.of(spec, slot)
    return dense.with_axis(-2) if len(spec.shape) == 1 else dense


def _host_exponents(buffer: View) -> Exponents:
    """Rounded outwards, so that like tensors share their plans."""
    low, high = Exponents.from_header(as_numpy(buffer)[:8].view(np.int32).tolist())
    return Exponents(min(low, -32), max(high, 0))


def _as_bytes(codes: View, name: str, bits: int) -> View:
    """Any one-byte type is taken for its bits. Wider integers are converted on the host."""
    spec = codes.spec
    if spec.dtype.itemsize == 1 and spec.dtype.kind != "b":
        codes = codes._replace(spec=replace(spec, dtype=dtypes.uint8))
    elif spec.dtype.kind not in "iu" or spec.device != "cpu":
        raise TypeError(f"{name} is {spec.dtype}; pass bytes, which encode() makes from values")
    if spec.device != "cpu" or 0 in spec.shape or (bits == 8 and spec.dtype.itemsize == 1):
        return codes
    array = as_numpy(codes)
    if array.min() < 0 or array.max() >> bits:
        raise ValueError(
            f"{name} must lie in 0..{(1 << bits) - 1}; is it packed, or of another type?"
        )
    converted = NUMPY.view(array.astype(np.uint8, copy=False))
    return converted._replace(spec=replace(converted.spec, library=spec.library))


def _as_float32(numbers: Any, name: str) -> View:
    held = view(numbers, name)
    if held.spec.dtype == dtypes.float32:
        return held
    if held.spec.dtype.itemsize == 1 or held.spec.dtype.kind in "cOSU":
        raise TypeError(f"{name} is {held.spec.dtype}; this format's is float32")
    return NUMPY.view(to_numpy(held).astype(np.float32))


def _assemble_checked(
    codes: View, library: Library, scales: Any, tensor_scale: Any, format: Format, axis: int
) -> QuantizedTensor:
    context, shape = context_for(codes.spec.device, library), codes.spec.shape
    _new_matrices(context, format, shape, axis, "codes")
    if format.scale_dtype == dtypes.float32:
        held = _as_float32(scales, "scales")
    else:
        held = _as_bytes(view(scales, "scales"), "scales", 8)
    if format.tensor_scale != (tensor_scale is not None):
        need = "needs a" if format.tensor_scale else "has no"
        raise ValueError(f"{format} {need} tensor_scale")
    outer = None if tensor_scale is None else _as_float32(tensor_scale, "tensor_scale")
    held = _stretched(context.bring(held), _grid(format, shape, axis), "scales")
    outer = outer and _stretched(context.bring(outer), shape[:-2], "tensor_scale")
    return _assemble(context, codes, held, outer, format=format, axis=axis)


def _stretched(held: View, shape: Shape, name: str) -> View:
    """One number serves for all; otherwise the shape must match."""
    spec = held.spec
    if math.prod(spec.shape) == 1 and (
        name == "tensor_scale" or math.prod(shape) == 1 or not spec.shape
    ):
        return held._replace(spec=replace(spec, shape=shape, strides=(0,) * len(shape)))
    if spec.shape != shape:
        raise ValueError(f"{name} is {spec.shape}, but these codes need {shape}")
    return held


def _assemble(
    context: DeviceContext,
    codes: View,
    scales: View,
    outer: View | None,
    *,
    format: Format,
    axis: int,
) -> QuantizedTensor:
    matrices = _new_matrices(context, format, codes.spec.shape, axis, "codes")
    buffer = context.empty((matrices.nbytes,), dtypes.uint8)
    plan = conversions.from_codes(
        context.backend,
        _matrices_of(codes.spec, Slot.A),
        _matrices_of(scales.spec, Slot.C),
        outer and Dense.of(outer.spec, Slot.D).with_axis(-1).with_axis(-1),
        matrices,
    )
    context.run(plan, a=codes, b=buffer, c=scales, d=outer)
    return QuantizedTensor(matrices, buffer, context.library, len(codes.spec.shape) == 1)


def _repacked(context: DeviceContext, source: View, bits: tuple[int, int], columns: int) -> View:
    if bits[0] == bits[1]:
        return source
    result = context.empty((*source.spec.shape[:-1], packed_length(columns, bits[1])), dtypes.uint8)
    operands = _matrices_of(source.spec, Slot.A), _matrices_of(result.spec, Slot.D)
    step = conversions.repack(context.backend, *operands, bits, columns)
    context.run(conversions.plan([step]), a=source, d=result)
    return result


def _rebuild(
    data: Any,
    scales: Any,
    format: Format,
    shape: Shape,
    outer: Any,
    axis: int,
    device: str,
    name: str,
) -> QuantizedTensor:
    host = QuantizedTensor.from_packed(data, scales, format, shape, outer, axis=axis)
    return in_library(host, library_named(name), device)


def _full_index(index: Any, shape: Shape, full_shape: Shape) -> list[int | slice]:
    picks = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, pick in enumerate(picks) if pick is ...), len(picks))
    named = len(picks) - (gap < len(picks))
    if named > len(shape):
        raise IndexError(f"{named} indices are too many for a tensor of shape {shape}")
    picks[gap : gap + 1] = [slice(None)] * (len(shape) - named)
    if not all(isinstance(p, slice | int | np.integer) and not isinstance(p, bool) for p in picks):
        raise TypeError(
            "a QuantizedTensor takes integers, slices and ...; dequantize() it for more"
        )
    whole = [slice(None)] * (len(full_shape) - len(shape))
    return [*whole, *(pick if isinstance(pick, slice) else int(pick) for pick in picks)]


def _as_range(pick: int | slice, extent: int) -> range:
    if isinstance(pick, slice):
        return range(extent)[pick] or range(0)
    if not -extent <= pick < extent:
        raise IndexError(f"index {pick} is outside an axis of {extent}")
    return range(pick % extent, pick % extent + 1)


def _blocks_of(side: range, length: int) -> range:
    """The blocks under a slice, if it leaves them as blocks."""
    if length == 1 or not side:
        return side
    first, last = side[0] // length, side[-1] // length
    if first != last and (side.step != 1 or side.start % length):
        raise ValueError(
            f"index cuts across blocks of {length}: start on a multiple of that with step 1, "
            "or dequantize() first"
        )
    return range(first, last + 1)


def _sliced(whole: View, sides: list[range], dropped: list[int]) -> View:
    spec = whole.spec
    shape, strides, pointer = list(spec.shape), list(spec.strides), whole.pointer
    for axis in range(-min(len(shape), 2), 0):
        pointer += sides[axis].start * strides[axis]
        shape[axis], strides[axis] = len(sides[axis]), sides[axis].step * strides[axis]
    for axis in dropped:
        del shape[axis], strides[axis]
    cut = replace(spec, shape=tuple(shape), strides=tuple(strides), aligned=False)
    return View(cut, pointer, whole.owner)
