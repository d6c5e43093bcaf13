"""Quantized tensors, and the calls that make them."""

from __future__ import annotations

import ctypes
import math
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anygemm.arrays import TORCH, Library, Shape, Spec, View, library_named, view
from anygemm.backends import conversions
from anygemm.caching import cached_property
from anygemm.dispatch import DeviceContext, context_for, device_name, open_device, to_numpy
from anygemm.formats import Format, as_format, blocks, dtypes, packed_length
from anygemm.formats.dtypes import DType, as_dtype, listed
from anygemm.formats.format import Plane
from anygemm.planes import as_bytes, checked_planes
from anygemm.problem.describe import check_extents
from anygemm.problem.dynamic import Dynamic, bucket_bound
from anygemm.problem.layout import Exponents
from anygemm.problem.operand import Dense, Packed, RowsKey, as_rows, packed_spec, with_rows
from anygemm.runtime.arguments import Bindings, bind
from anygemm.runtime.compile import plan_cache
from anygemm.runtime.plan import Launch, Plan
from anygemm.slicing import as_range, blocks_of, check_rows, full_index, sliced

_QUANTIZABLE = (*dtypes.FLOATS, dtypes.int8, dtypes.uint8, dtypes.int32, dtypes.int64)
_Compiled = tuple[Callable[[Bindings], None], Callable[[Bindings], Shape]]
"""A function that quantizes, and one that gives the shape of the bytes that it writes."""


class QuantizedTensor:
    """Codes and scales in a layout that suits their device. It never changes."""

    __array_ufunc__ = None
    requires_grad = False

    def __init__(self, matrices: Packed, buffer: View, library: Library, ndim: int) -> None:
        """Private: use `quantize`, `from_codes` or `from_packed`."""
        if buffer.spec.device == "cpu" and matrices.exponents is None:
            matrices = replace(matrices, exponents=_host_exponents(buffer))
        spec = packed_spec(matrices, ndim, buffer.spec.device, library)
        self._view = View(spec, buffer.pointer, buffer)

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
        """The axis along which a block's length runs: -1, or -2 once transposed."""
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
        """Serves the modules that multiply by a layer's weight themselves."""
        if function.__name__ == "matmul" and not options:
            return _gemm()(*arguments)
        if function.__name__ != "linear":
            return NotImplemented
        named = dict(zip(("input", "weight", "bias"), arguments, strict=False)) | (options or {})
        return _gemm()(named["input"], named["weight"].T, named.get("bias"))

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("a QuantizedTensor does not expand by itself; call dequantize()")

    def __reduce__(self) -> tuple[Any, ...]:
        planes = {x.name: to_numpy(self._plane(x)).copy() for x in self.format.planes[1:]}
        data, scales = to_numpy(self._bit_stream()).copy(), planes.pop("scales")
        fields = self.format, self.shape, planes.pop("tensor_scale", None), self.axis
        return _rebuild, (data, scales, *fields, self.device, self._library.name, planes)

    def __deepcopy__(self, memo: Any) -> QuantizedTensor:
        return self

    def dequantize(self, dtype: Any = np.float32) -> Any:
        """Gives each value, rounded once."""
        values = self._read(conversions.dequantize, self.shape, _float_type(dtype))
        return self._context.deliver(values)

    def take(self, rows: Any, dtype: Any = np.float32) -> Any:
        """Gives `dequantize(dtype)[rows]` for a matrix, and decodes only those rows.

        A row that is not there is an error, or gives NaN if only a GPU can see its number.
        """
        if self.ndim != 2 or self.axis != -1:
            raise ValueError(
                f"take needs a matrix with blocks along its rows, but this is {self.shape} with "
                f"axis {self.axis}; index it, or dequantize() it"
            )
        context, taken = self._context, view(rows, "rows")
        check_rows(taken, len(self))
        taken = context.bring(taken)
        allocate, run = _taker(self._view.spec, taken.spec, _float_type(dtype))
        result = context.memory.view(allocate())
        run({"packed": self._view.pointer, "taken": taken.pointer, "y": result.pointer})
        return context.deliver(result)

    def codes(self) -> Any:
        """Gives a byte for each element."""
        return self._delivered(self.format.planes[0])

    def packed(self) -> Any:
        """Gives the codes as a bit stream, as `pack` does."""
        return self._context.deliver(self._bit_stream())

    def scales(self) -> Any:
        """Gives a byte or a float for each block."""
        return self._delivered(self.format.planes[1])

    def planes(self) -> dict[str, Any]:
        """Gives the scales and every other array but the codes, as `from_codes` names them."""
        return {plane.name: self._delivered(plane) for plane in self.format.planes[1:]}

    @property
    def tensor_scale(self) -> Any:
        """A float32 for each matrix, or for each row; None if the format has none."""
        return self._delivered(self.format.planes[-1]) if self.format.tensor_scale else None

    def to(self, device: Any) -> QuantizedTensor:
        """The same values, laid out for another device."""
        context = context_for(device_name(device), self._library)
        if context.device == self.device:
            return self
        planes = [context.bring(self._plane(plane)) for plane in self.format.planes]
        return assemble(context, planes, self.format, self.axis)

    def __getitem__(self, index: Any) -> QuantizedTensor:
        """Takes integers and slices. Whole matrices are shared; parts of them are copied."""
        *batch, rows, columns = full_index(index, self.shape, self._matrices.shape)
        matrices = self._matrices
        sides = [as_range(pick, n) for pick, n in zip(batch, matrices.batch, strict=True)]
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
        **planes: Any,
    ) -> QuantizedTensor:
        """The inverse of `codes` and `planes`. It is made where `codes` is."""
        format = as_format(format)
        held = as_bytes(view(codes, "codes"), "codes", format.element.bits)
        planes |= {"scales": scales, "tensor_scale": tensor_scale}
        return _assemble_checked(held, held.spec.library, planes, format, axis)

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
        **planes: Any,
    ) -> QuantizedTensor:
        """Does as `from_codes` does, with the bit stream that `packed` gives."""
        format, shape = as_format(format), tuple(map(operator.index, shape))
        held, bits = as_bytes(view(data, "data"), "data", 8), format.element.bits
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
        planes |= {"scales": scales, "tensor_scale": tensor_scale}
        return _assemble_checked(codes, held.spec.library, planes, format, axis)

    @property
    def _matrices(self) -> Packed:
        return self._view.spec.packed  # type: ignore[no-any-return]

    @property
    def _library(self) -> Library:
        return self._view.spec.library

    @property
    def _context(self) -> DeviceContext:
        return context_for(self.device, self._library)

    def _seen_as(self, matrices: Packed) -> QuantizedTensor:
        return QuantizedTensor(matrices, self._view.owner, self._library, self.ndim)

    def _read(self, conversion: Callable[..., Launch], shape: Shape, dtype: DType) -> View:
        result = self._context.empty(shape, dtype)
        target = _as_matrices(result.spec, "y", len(self._matrices.shape))
        launch = conversion(self._context.backend, self._matrices, target)
        self._context.run([launch], packed=self._view.owner, y=result)
        return result

    def _plane(self, plane: Plane) -> View:
        shape = plane.shape(self.shape, self._matrices.transposed)
        return self._read(partial(conversions.load_plane, plane=plane), shape, plane.dtype)

    def _delivered(self, plane: Plane) -> Any:
        return self._context.deliver(self._plane(plane))

    def _bit_stream(self) -> View:
        codes = self.format.planes[0]
        return _repacked(self._context, self._plane(codes), (8, codes.bits), self.shape[-1])

    def _cut(self, rows: int | slice, columns: int | slice) -> QuantizedTensor:
        matrices, format = self._matrices, self.format
        sides = [
            as_range(pick, n) for pick, n in zip((rows, columns), matrices.shape[-2:], strict=True)
        ]
        dropped = [axis for axis, pick in ((-2, rows), (-1, columns)) if isinstance(pick, int)]
        if not dropped and sides == [range(n) for n in matrices.shape[-2:]]:
            return self
        if dropped and (matrices.batch or self.axis in dropped):
            raise IndexError(
                "an integer may pick a batch entry, or one line of blocks from a single matrix; "
                "use a slice, or dequantize() first"
            )
        if format.permuted and sides[self.axis] != range(matrices.shape[self.axis]):
            raise ValueError(
                "index cuts across blocks, which act-order scatters along that axis; "
                "dequantize() first"
            )
        planes = []
        for plane in format.planes:
            block = (plane.block or ())[:: -1 if matrices.transposed else 1]
            picks = [blocks_of(side, length) for side, length in zip(sides, block, strict=False)]
            planes.append(
                sliced(self._plane(plane), picks, dropped) if picks else self._plane(plane)
            )
        return assemble(self._context, planes, format, -1 if dropped else self.axis)


def quantize(
    x: Any, format: str | Format, *, axis: int = -1, rule: str | None = None
) -> QuantizedTensor:
    """`x` in a block-scaled format, on its own device. Blocks run along `axis`."""
    source = view(x, "x")
    matrices, allocate, run, context = _quantizer(source.spec, as_format(format), axis, rule)
    buffer = context.memory.view(allocate())
    run({"x": source.pointer, "packed": buffer.pointer, "m": matrices.shape[-2]})
    return QuantizedTensor(matrices, buffer, context.library, len(source.spec.shape))


@plan_cache
def _quantizer(
    spec: Spec, format: Format, axis: int, rule: str | None
) -> tuple[Packed, Callable[[], Any], Callable[[Bindings], None], DeviceContext]:
    if spec.dtype not in _QUANTIZABLE:
        raise TypeError(f"x is {spec.dtype}; convert it to one of {listed(_QUANTIZABLE)}")
    context = context_for(spec.device, spec.library)
    matrices = _new_matrices(context, format, spec.shape, axis, "x")
    rule = blocks.check_rule(format, rule)
    rows = len(spec.shape) == 2 and not matrices.transposed and as_rows(spec)
    if rows:
        run, size = _for_bucket(rows, bucket_bound(spec.shape[0], spec.device), format, rule)
    else:
        run, size = _compiled(spec, matrices, rule)
    allocate = context.memory.allocator(size({"m": matrices.shape[-2]}), dtypes.uint8, spec.device)
    return matrices, allocate, run, context


@plan_cache
def _for_bucket(rows: RowsKey, bound: int, format: Format, rule: str | None) -> _Compiled:
    spec = with_rows(rows, Dynamic(bound))
    layout = open_device(spec.device)[0].layout(format)
    return _compiled(spec, Packed.new(layout, spec.shape, "packed"), rule)


def _compiled(spec: Spec, matrices: Packed, rule: str | None) -> _Compiled:
    context = context_for(spec.device, spec.library)
    plan = conversions.quantize(context.backend, _as_matrices(spec, "x"), matrices, rule)
    return context.runner(plan), bind([matrices.nbytes])


@plan_cache
def _taker(
    tensor: Spec, rows: Spec, dtype: DType
) -> tuple[Callable[[], Any], Callable[[Bindings], None]]:
    context, count, columns = (
        context_for(tensor.device, tensor.library),
        math.prod(rows.shape),
        tensor.shape[1],
    )
    check_extents((count,), "rows")
    numbers = Dense.of(rows, "taken").with_axis(-1).with_axis(-1)
    target = replace(
        Dense.in_workspace((count, columns), dtype), base="y", aligned=tensor.device != "cpu"
    )
    plan = Plan("take", "", (conversions.take(context.backend, tensor.packed, numbers, target),))
    allocate = context.memory.allocator((*rows.shape, columns), dtype, tensor.device)
    return allocate, context.runner(plan, [rows.library] * rows.library.reaches(tensor.device))


def _float_type(dtype: Any) -> DType:
    found = as_dtype(dtype, "dtype")
    if found not in dtypes.FLOATS:
        raise TypeError(f"dtype is {found}; choose one of {listed(dtypes.FLOATS)}")
    return found


def in_library(tensor: QuantizedTensor, library: Library, device: str) -> QuantizedTensor:
    """Its memory is shared if it is there already, and so may be another library's."""
    return QuantizedTensor(tensor._matrices, tensor._view.owner, library, tensor.ndim).to(device)


def _gemm() -> Callable[..., Any]:
    """Finds `gemm` late, since its module imports this one."""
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
        return Packed.new(layout, full, "packed")
    return Packed.new(layout, (*full[:-2], full[-1], full[-2]), "packed").mT


def _as_matrices(spec: Spec, base: str, rank: int = 2) -> Dense:
    """Adds the axes that a vector, or a plane with one number for each matrix, lacks."""
    dense = Dense.of(spec, base)
    while len(dense.shape) < rank:
        dense = dense.with_axis(-2 if len(spec.shape) == rank - 1 else -1)
    return dense


def _host_exponents(buffer: View) -> Exponents:
    """Reads the header's range, and widens it so that like tensors share their plans."""
    low, high = Exponents.from_header((ctypes.c_int32 * 2).from_address(buffer.pointer))
    return Exponents(min(low, -32), max(high, 0))


def _assemble_checked(
    codes: View, library: Library, given: dict[str, Any], format: Format, axis: int
) -> QuantizedTensor:
    context, shape = context_for(codes.spec.device, library), codes.spec.shape
    transposed = _new_matrices(context, format, shape, axis, "codes").transposed
    others = checked_planes(context, given, format, shape, transposed)
    return assemble(context, [codes, *others], format, axis)


def assemble(
    context: DeviceContext, planes: list[View], format: Format, axis: int
) -> QuantizedTensor:
    shape, named = planes[0].spec.shape, dict(zip(format.planes, planes, strict=True))
    matrices = _new_matrices(context, format, shape, axis, "codes")
    buffer, rank = context.empty((matrices.nbytes,), dtypes.uint8), len(matrices.shape)
    sources = {plane: _as_matrices(x.spec, plane.name, rank) for plane, x in named.items()}
    launches = conversions.store_planes(context.backend, sources, matrices)
    context.run(launches, packed=buffer, **{plane.name: x for plane, x in named.items()})
    return QuantizedTensor(matrices, buffer, context.library, len(shape))


def _repacked(context: DeviceContext, source: View, bits: tuple[int, int], columns: int) -> View:
    if bits[0] == bits[1]:
        return source
    result = context.empty((*source.spec.shape[:-1], packed_length(columns, bits[1])), dtypes.uint8)
    operands = _as_matrices(source.spec, "x"), _as_matrices(result.spec, "y")
    launch = conversions.repack(context.backend, *operands, bits, columns)
    context.run([launch], x=source, y=result)
    return result


def _rebuild(
    data: Any,
    scales: Any,
    format: Format,
    shape: Shape,
    tensor_scale: Any,
    axis: int,
    device: str,
    name: str,
    planes: dict[str, Any] | None = None,
) -> QuantizedTensor:
    host = QuantizedTensor.from_packed(
        data, scales, format, shape, tensor_scale, axis=axis, **planes or {}
    )
    return in_library(host, library_named(name), device)
