"""The definition of quantizing, in NumPy. The kernels give the same bits.

A scale is handled as its code: a byte, or a float's bits. Either way, neighbouring
codes are neighbouring scales.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.format import Format
from anygemm.formats.types import Codes, FloatScale, NumberType, ScaleType, e8m0

Floats = NDArray[np.float64]
ScaleCodes = NDArray[np.int64]

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_TINY = float(np.finfo(np.float32).smallest_subnormal)
FLOAT32_MIN_NORMAL = float(np.finfo(np.float32).smallest_normal)

ERROR_UNIT = 2.0**-36
"""`mse` adds squared errors as integer multiples of this, so any order gives the same total."""
INTEGER_CANDIDATES = 16
"""The number of ranges that `mse` tries for a block of integers."""
MARGIN_BITS = 12
"""Those errors are rounded, so a range must beat the default by one part in 2 ** this."""


class Blocks(NamedTuple):
    """An array for each plane of a format, and None for the planes that it lacks."""

    codes: Codes
    scales: NDArray[Any]
    tensor_scale: NDArray[np.float32] | None = None
    zero_points: Codes | None = None
    offsets: NDArray[Any] | None = None
    super_scales: NDArray[np.float16] | None = None
    super_offsets: NDArray[np.float16] | None = None
    permutation: NDArray[np.int32] | None = None


def check_rule(format: Format, rule: str | None) -> str | None:
    """Validates a rule, or gives the default. With `None`, a block's extremes set its scale."""
    if format.scales_rows:
        raise ValueError(
            "cannot quantize with a tensor scale for each row; concatenate() makes those"
        )
    if extras := [name for name in format.options if name != "zero_point"]:
        raise ValueError(
            f"cannot quantize to a format with {extras[0]}=, such as {format}; such weights come "
            "from a checkpoint or from_codes(). For integers, try 'int4', 'int4_zp' or 'int8_row'"
        )
    allowed = ("floor", "even", "ceil", "rceil", "mse") if format.scale == e8m0 else ("mse",)
    if rule is None:
        return default_rule(format)
    if rule not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"rule for {format.scale} scales must be None or {choices}, not {rule!r}")
    return rule


def default_rule(format: Format) -> str | None:
    if format.scale != e8m0:
        return None
    return "rceil" if format.element.bits == 8 else "even"


def step_up_from(element: NumberType, rule: str) -> float:
    """The significand of amax, in [1, 2], from which a rule rounds up to the next E8M0 scale."""
    return {
        "floor": 2.0,
        "even": 2 - 2.0 ** -(element.mantissa_bits + 1),
        "ceil": float(np.nextafter(1, 2)),
        "rceil": float(np.nextafter(element.max / 2**element.emax, 2)),
    }[rule]


def candidate_steps(scale: ScaleType) -> list[int]:
    """The offsets from the default scale's code that `mse` tries. The first wins a tie."""
    if scale == e8m0:
        return [0, -1, 1]
    return [eighths << (scale.mantissa_bits - 3) for eighths in (0, -1, 1, -2, 2, 3, 4, 5, 6)]


def shrinkage(element: NumberType, candidate: Any) -> Any:
    """Gives the part of a block's range that a candidate of `mse` spans, in Python or a kernel.

    The full range then takes a few more steps than there are, so long codes shrink it least.
    """
    return element.max / (element.max + candidate * (candidate + 8) * (1 / 32))


def granule(format: Format) -> int:
    """Gives the length of the aligned runs of a row that always lie in one block."""
    return math.gcd(format.block_length, 64)


def scale_code_limits(scale: ScaleType) -> tuple[int, int, int]:
    """The codes of the smallest positive scale, the largest finite one, and NaN."""
    if isinstance(scale, NumberType):
        return int(scale.has_zero), scale.max_code, scale.max_code + 1
    return 1, scale.max_code, scale.max_code + 1 + (1 << scale.mantissa_bits - 1)


def tensor_scale_divisor(format: Format) -> float:
    """The ratio amax / tensor_scale, which makes the top scale 1, or its max if it is narrow."""
    scale = format.scale
    if isinstance(scale, NumberType) and scale != e8m0:
        return format.element.max * scale.max
    return format.element.max


@np.errstate(invalid="ignore", over="ignore")
def quantize(x: NDArray[Any], format: Format, rule: str | None = None) -> Blocks:
    """Quantizes matrices of shape `[..., rows, columns]` to codes and scales."""
    rule = check_rule(format, rule)
    wide = x.astype(np.float64)
    amax = _per_block(np.maximum, np.abs(wide), format)
    finite = np.isfinite(amax)
    amax = np.where(finite, np.minimum(amax, FLOAT32_MAX), 0.0)
    wide = np.where(_per_element(finite, format, x.shape), wide, 0.0)
    wide = np.clip(wide, -FLOAT32_MAX, FLOAT32_MAX)

    found = (_to_integers if format.is_integer else _to_floats)(wide, amax, format, rule)
    scales = np.where(finite, found.scales, scale_code_limits(format.scale)[2])
    return found._replace(scales=_stored(scales, format))


def magnitudes(blocks: Blocks, format: Format) -> Floats:
    """What the error bound counts for each element: |scale * element| + |offset|."""
    if blocks.offsets is None:
        return np.abs(dequantize(blocks, format))
    terms = (
        blocks._replace(**{x: np.zeros_like(getattr(blocks, x))}) for x in ("offsets", "scales")
    )
    return np.asarray(sum(np.abs(dequantize(term, format)) for term in terms))


@np.errstate(invalid="ignore")
def dequantize(blocks: Blocks, format: Format) -> Floats:
    """The value of every element. A scale or offset that is not finite makes its block NaN."""

    def spread(name: str, absent: Any) -> Any:
        if (grid := getattr(blocks, name)) is None:
            return absent
        is_code = name == "scales" and isinstance(format.scale, NumberType)
        values = _scale_values(grid, format) if is_code else grid.astype(np.float64)
        values = np.where(np.isfinite(values), values, np.nan)
        return _per_element(values, format, blocks.codes.shape, name)

    values = format.element.values[blocks.codes] - spread("zero_points", format.zero_point)
    values *= spread("scales", 1) * spread("super_scales", 1)
    if format.offset:
        values += spread("offsets", 0) * spread("super_offsets", 1)
    if blocks.tensor_scale is not None:
        values *= (
            blocks.tensor_scale if format.scales_rows else blocks.tensor_scale[..., None, None]
        )
    if blocks.permutation is not None:
        values = np.take_along_axis(values, np.argsort(blocks.permutation), axis=-1)
    return np.asarray(values)


def _to_floats(x: Floats, amax: Floats, format: Format, rule: str | None) -> Blocks:
    tensor_scale = _tensor_scale(amax, format)
    first_rule = default_rule(format) if rule == "mse" else rule
    scales = _scale_by_rule(amax / tensor_scale, format, first_rule)
    scales -= _overflows(scales, tensor_scale, format)
    if rule == "mse":
        scales = _scale_by_mse(x, amax, scales, tensor_scale, format)

    codes = _encode(x, _divisors(scales, tensor_scale, format, x.shape), format.element)
    per_matrix = tensor_scale[..., 0, 0].astype(np.float32) if format.tensor_scale else None
    return Blocks(codes, scales, per_matrix)


def _tensor_scale(amax: Floats, format: Format) -> Floats:
    tensor_amax = amax.max(axis=(-2, -1), keepdims=True, initial=0.0)
    if not format.tensor_scale:
        return np.ones(tensor_amax.shape)
    rounded = (tensor_amax / tensor_scale_divisor(format)).astype(np.float32).astype(np.float64)
    return np.asarray(np.where(tensor_amax > 0, np.maximum(rounded, FLOAT32_TINY), 1.0))


def _scale_by_rule(amax: Floats, format: Format, rule: str | None) -> ScaleCodes:
    element, scale = format.element, format.scale
    if rule is not None:
        fraction, exponent = np.frexp(amax)
        codes = exponent - 1 + (2 * fraction >= step_up_from(element, rule)) - element.emax + 127
    elif isinstance(scale, NumberType):
        codes = scale.encode(amax / element.max)
    else:
        codes = scale.round(amax / element.max, np.rint)
    min_code, max_code, _ = scale_code_limits(scale)
    return np.where(amax > 0, np.clip(codes.astype(np.int64), min_code, max_code), 0)


def _overflows(scales: ScaleCodes, tensor_scale: Floats, format: Format) -> NDArray[np.bool_]:
    return _scale_values(scales, format) * tensor_scale * format.element.max > FLOAT32_MAX


def _scale_by_mse(
    x: Floats, amax: Floats, first: ScaleCodes, tensor_scale: Floats, format: Format
) -> ScaleCodes:
    min_code, max_code, _ = scale_code_limits(format.scale)
    norms = _per_element(np.where(amax > 0, amax, 1.0), format, x.shape)
    candidates, errors = [], []
    for step in candidate_steps(format.scale):
        scales = np.clip(first + step, min_code, max_code)
        scales = np.where(_overflows(scales, tensor_scale, format) | (amax == 0), first, scales)
        divisors = _divisors(scales, tensor_scale, format, x.shape)
        miss = (x - format.element.values[_encode(x, divisors, format.element)] * divisors) / norms
        candidates.append(scales)
        errors.append(_per_block(np.add, (miss * miss / ERROR_UNIT).astype(np.uint64), format))
    return np.asarray(np.choose(np.argmin(errors, axis=0), candidates))


def _encode(x: Floats, divisors: Floats, element: NumberType) -> Codes:
    # The clip keeps int8 symmetric: -2 times the largest scale would overflow.
    return element.encode(np.clip(x / divisors, -element.max, element.max))


def _to_integers(x: Floats, amax: Floats, format: Format, rule: str | None) -> Blocks:
    below, above = (_per_block(np.maximum, np.maximum(side, 0), format) for side in (-x, x))
    part = 1.0
    if rule == "mse":
        parts = shrinkage(format.element, np.arange(INTEGER_CANDIDATES))
        fits = (_fit(below * part, above * part, format) for part in parts)
        errors = np.array([_integer_errors(x, amax, *fit, format) for fit in fits])
        errors[0] -= errors[0] >> MARGIN_BITS
        part = parts[np.argmin(errors, axis=0)]
    scales, zero_points = _fit(below * part, above * part, format)
    steps = _steps(x, scales, zero_points, format)
    codes = (steps + _per_element(zero_points, format, x.shape)).astype(np.uint8)
    stored = zero_points.astype(np.uint8) if format.zero_point == "stored" else None
    return Blocks(codes, scales, zero_points=stored)


def _fit(below: Floats, above: Floats, format: Format) -> tuple[ScaleCodes, Floats]:
    """Gives the least scales, and the zero points, whose codes span from -below to above."""
    top, zero, scale = format.element.max, format.zero_point, format.scale
    assert isinstance(scale, FloatScale)
    if isinstance(zero, int):
        # A side that has no codes is left to clip.
        needs = [side / count for side, count in ((below, zero), (above, top - zero)) if count]
        return scale.round(np.max(needs, axis=0), np.ceil), np.full(below.shape, float(zero))
    scales = scale.round((below + above) / top, np.ceil)
    steps = below / np.maximum(_scale_values(scales, format), FLOAT32_TINY)
    return scales, np.minimum(np.rint(steps), top)


def _steps(x: NDArray[Any], scales: ScaleCodes, zero_points: Floats, format: Format) -> Floats:
    """Gives code - zero point, by a division in x's type. No step goes beyond float32's range."""
    divisors = _divisors(scales, 1.0, format, x.shape)
    zero, reach = _per_element(zero_points, format, x.shape), np.floor(FLOAT32_MAX / divisors)
    limits = -np.minimum(zero, reach), np.minimum(format.element.max - zero, reach)
    return np.asarray(np.clip(np.rint(x / divisors.astype(x.dtype)), *limits))


def _integer_errors(
    x: Floats, amax: Floats, scales: ScaleCodes, zero_points: Floats, format: Format
) -> NDArray[np.uint64]:
    """Gives each block's squared error. A granule's is summed in float32, by adding halves."""
    single, length = x.astype(np.float32), granule(format)
    values = _steps(single, scales, zero_points, format) * _divisors(scales, 1.0, format, x.shape)
    norms = _per_element(1 / np.maximum(amax, FLOAT32_MIN_NORMAL), format, x.shape)
    squares = np.square((single - values.astype(np.float32)) * norms.astype(np.float32))
    squares = np.pad(squares, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % length)])
    sums = squares.reshape(*x.shape[:-1], squares.shape[-1] // length, length)
    while sums.shape[-1] > 1:
        sums = np.add(*np.split(sums, 2, axis=-1))
    units = np.zeros(x.shape, np.uint64)
    units[..., ::length] = sums[..., 0] / ERROR_UNIT
    return _per_block(np.add, units, format)


def _divisors(
    scales: ScaleCodes, tensor_scale: Floats | float, format: Format, shape: tuple[int, ...]
) -> Floats:
    values = _scale_values(scales, format) * tensor_scale
    return _per_element(np.where(values > 0, values, 1.0), format, shape)


def _stored(scales: ScaleCodes, format: Format) -> NDArray[Any]:
    return scales.astype(f"u{format.scale_dtype.itemsize}").view(format.scale_dtype)


def _scale_values(scales: ScaleCodes, format: Format) -> Floats:
    if isinstance(format.scale, NumberType):
        return format.scale.values[scales]
    return _stored(scales, format).astype(np.float64)


def _per_block(reduce: np.ufunc, x: NDArray[Any], format: Format) -> NDArray[Any]:
    for axis, side in ((-1, format.block_length), (-2, format.block_rows)):
        x = reduce.reduceat(x, np.arange(0, x.shape[axis], side), axis=axis)
    return x


def _per_element(
    grid: NDArray[Any], format: Format, shape: tuple[int, ...], plane: str = "scales"
) -> NDArray[Any]:
    height, length = format.plane(plane).block or shape[-2:]
    return grid[..., np.arange(shape[-2])[:, None] // height, np.arange(shape[-1]) // length]
