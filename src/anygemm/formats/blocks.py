"""The definition of quantizing, in NumPy. The kernels give the same bits.

A scale is handled as its code: a byte, or a float32's bits. Either way, neighbouring
codes are neighbouring scales.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.formats.format import Format
from anygemm.formats.types import Codes, NumberType, ScaleType, e8m0

Floats = NDArray[np.float64]
ScaleCodes = NDArray[np.int64]

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_TINY = float(np.finfo(np.float32).smallest_subnormal)
FLOAT32_MAX_CODE = 0x7F7FFFFF
FLOAT32_NAN_CODE = 0x7FC00000

ERROR_UNIT = 2.0**-36
"""`mse` counts squared errors in these units, so that their sum has no order."""


class Blocks(NamedTuple):
    codes: Codes
    scales: NDArray[Any]
    tensor_scale: NDArray[np.float32] | None


def check_rule(format: Format, rule: str | None) -> str | None:
    """The rule to use. `None` is the block's maximum over the element's."""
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
    """The significand of a block's maximum, in [1, 2], from which a rule takes the next scale."""
    return {
        "floor": 2.0,
        "even": 2 - 2.0 ** -(element.mantissa_bits + 1),
        "ceil": float(np.nextafter(1, 2)),
        "rceil": float(np.nextafter(element.max / 2**element.emax, 2)),
    }[rule]


def candidate_steps(scale: ScaleType) -> list[int]:
    """How far from the default scale's code `mse` looks. The first of equals wins."""
    if scale == e8m0:
        return [0, -1, 1]
    return [eighths << (scale.mantissa_bits - 3) for eighths in (0, -1, 1, -2, 2, 3, 4, 5, 6)]


def scale_code_limits(scale: ScaleType) -> tuple[int, int, int]:
    """The codes of the least positive scale, the greatest, and NaN."""
    if isinstance(scale, NumberType):
        return int(scale.has_zero), scale.max_code, scale.max_code + 1
    return 1, FLOAT32_MAX_CODE, FLOAT32_NAN_CODE


def tensor_scale_divisor(format: Format) -> float:
    """A tensor scale brings the top block to a short scale's maximum, and to 1 for wide ones."""
    scale = format.scale
    short = isinstance(scale, NumberType) and scale != e8m0
    return format.element.max * (scale.max if isinstance(scale, NumberType) and short else 1.0)


@np.errstate(invalid="ignore", over="ignore")
def quantize(x: NDArray[Any], format: Format, rule: str | None = None) -> Blocks:
    """Codes and scales for matrices `[..., rows, columns]`."""
    rule = check_rule(format, rule)
    wide = x.astype(np.float64)
    maxima = _per_block(np.maximum, np.abs(wide), format)
    finite = np.isfinite(maxima)
    maxima = np.where(finite, np.minimum(maxima, FLOAT32_MAX), 0.0)
    wide = np.where(_per_element(finite, format, x.shape), wide, 0.0)
    wide = np.clip(wide, -FLOAT32_MAX, FLOAT32_MAX)

    outer = _tensor_scale(maxima, format)
    scales = _first_choice(maxima / outer, format, default_rule(format) if rule == "mse" else rule)
    scales -= _overflows(scales, outer, format)
    if rule == "mse":
        scales = _least_error(wide, maxima, scales, outer, format)

    codes = _encode(wide, _divisors(scales, outer, format, x.shape), format.element)
    scales = np.where(finite, scales, scale_code_limits(format.scale)[2])
    tensor_scale = outer[..., 0, 0].astype(np.float32) if format.tensor_scale else None
    return Blocks(codes, _stored(scales, format), tensor_scale)


@np.errstate(invalid="ignore")
def dequantize(blocks: Blocks, format: Format) -> Floats:
    """The value of every element. A scale that is not finite makes its block NaN."""
    scale = format.scale
    scales = scale.values[blocks.scales] if isinstance(scale, NumberType) else blocks.scales
    scales = np.where(np.isfinite(scales), scales, np.nan).astype(np.float64)
    values = format.element.values[blocks.codes] * _per_element(scales, format, blocks.codes.shape)
    if blocks.tensor_scale is not None:
        values *= blocks.tensor_scale[..., None, None]
    return np.asarray(values)


def _tensor_scale(maxima: Floats, format: Format) -> Floats:
    top = maxima.max(axis=(-2, -1), keepdims=True, initial=0.0)
    if not format.tensor_scale:
        return np.ones(top.shape)
    rounded = (top / tensor_scale_divisor(format)).astype(np.float32).astype(np.float64)
    return np.asarray(np.where(top > 0, np.maximum(rounded, FLOAT32_TINY), 1.0))


def _first_choice(maxima: Floats, format: Format, rule: str | None) -> ScaleCodes:
    element, scale = format.element, format.scale
    if rule is not None:
        fraction, exponent = np.frexp(maxima)
        codes = exponent - 1 + (2 * fraction >= step_up_from(element, rule)) - element.emax + 127
    elif isinstance(scale, NumberType):
        codes = scale.encode(maxima / element.max)
    else:
        codes = (maxima / element.max).astype(np.float32).view(np.int32)
    least, greatest, _ = scale_code_limits(scale)
    return np.where(maxima > 0, np.clip(codes.astype(np.int64), least, greatest), 0)


def _overflows(scales: ScaleCodes, outer: Floats, format: Format) -> NDArray[np.bool_]:
    return _scale_values(scales, format) * outer * format.element.max > FLOAT32_MAX


def _least_error(
    x: Floats, maxima: Floats, first: ScaleCodes, outer: Floats, format: Format
) -> ScaleCodes:
    least, greatest, _ = scale_code_limits(format.scale)
    norms = _per_element(np.where(maxima > 0, maxima, 1.0), format, x.shape)
    candidates, errors = [], []
    for step in candidate_steps(format.scale):
        scales = np.clip(first + step, least, greatest)
        scales = np.where(_overflows(scales, outer, format) | (maxima == 0), first, scales)
        divisors = _divisors(scales, outer, format, x.shape)
        miss = (x - format.element.values[_encode(x, divisors, format.element)] * divisors) / norms
        candidates.append(scales)
        errors.append(_per_block(np.add, (miss * miss / ERROR_UNIT).astype(np.uint64), format))
    return np.asarray(np.choose(np.argmin(errors, axis=0), candidates))


def _encode(x: Floats, divisors: Floats, element: NumberType) -> Codes:
    # The clip keeps int8 symmetric: -2 times the top scale would overflow.
    return element.encode(np.clip(x / divisors, -element.max, element.max))


def _divisors(scales: ScaleCodes, outer: Floats, format: Format, shape: tuple[int, ...]) -> Floats:
    values = _scale_values(scales, format) * outer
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


def _per_element(grid: NDArray[Any], format: Format, shape: tuple[int, ...]) -> NDArray[Any]:
    rows = np.arange(shape[-2]) // format.block_rows
    columns = np.arange(shape[-1]) // format.block_length
    return grid[..., rows[:, None], columns]
