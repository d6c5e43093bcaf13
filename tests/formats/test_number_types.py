from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.formats import ELEMENTS
from anygemm.formats.types import FLOAT_SCALES

ML_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
GFLOAT = ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "int8", "e8m0")


def boundaries(number, dtype):
    """Every value, every midpoint, and their neighbours on both sides."""
    values = np.unique(number.values[np.isfinite(number.values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(dtype)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def gfloat_type(name):
    return getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{name}")


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_code_agrees_with_ml_dtypes(name):
    codes = np.arange(1 << getattr(ag, name).bits, dtype=np.uint8)
    expected, decoded = codes.view(ML_DTYPES[name]).astype(np.float32), ag.decode(codes, name)
    np.testing.assert_array_equal(decoded, expected)
    np.testing.assert_array_equal(
        np.signbit(decoded[expected == 0]), np.signbit(expected[expected == 0])
    )
    np.testing.assert_array_equal(getattr(ag, name).is_nan(codes), np.isnan(expected))


@pytest.mark.parametrize("name", [name for name in ML_DTYPES if name in ELEMENTS])
def test_every_boundary_agrees_with_ml_dtypes(name):
    x = boundaries(ELEMENTS[name], np.float32)
    np.testing.assert_array_equal(ag.encode(x, name), x.astype(ML_DTYPES[name]).view(np.uint8))


@pytest.mark.parametrize("name", GFLOAT)
def test_every_code_and_float64_boundary_agrees_with_gfloat(name):
    info, number = gfloat_type(name), getattr(ag, name)
    import gfloat

    codes = range(1 << number.bits)
    np.testing.assert_array_equal(
        ag.decode(codes, name), [gfloat.decode_float(info, c).fval for c in codes]
    )
    x = boundaries(number, np.float64)
    x = np.append(x[x >= number.min_positive] if name == "e8m0" else np.append(x, -1e300), 1e300)
    if name == "int8":  # gfloat saturates it only upwards
        x = x[x >= -2]
    expected = [gfloat.round_float(info, float(value), sat=True) for value in x]
    np.testing.assert_array_equal(ag.decode(ag.encode(x, name), name), expected)


@pytest.mark.parametrize(("name", "bias", "top"), [("ue4m3", 7, 0x7E), ("ue5m3", 15, 0xFE)])
def test_unsigned_scales_follow_composable_kernels_table(name, bias, top):
    def value(code):
        e, m = code >> 3, code & 7
        return 2.0 ** (e - bias) * (1 + m / 8) if e else m * 2.0 ** (-2 - bias)

    codes = np.arange(top + 1)
    values = np.array([value(code) for code in codes.tolist()])
    np.testing.assert_array_equal(ag.decode(codes, name), values)
    np.testing.assert_array_equal(ag.encode(values, name), codes)
    middles = (values[1:] + values[:-1]) / 2
    np.testing.assert_array_equal(ag.encode(middles, name), codes[:-1] + codes[:-1] % 2)
    np.testing.assert_array_equal(ag.encode(np.nextafter(middles, 0), name), codes[:-1])
    np.testing.assert_array_equal(ag.encode(np.nextafter(middles, np.inf), name), codes[1:])
    assert ag.encode([np.nan, -1, np.inf, -np.inf], name).tolist() == [top + 1] * 4
    assert ag.encode([0, -0.0, 1e-20, 200_000], name).tolist() == [0, 0, 0, top]
    assert ag.decode(ag.encode([1.05, 1.0625, 1.1875, 1.2], name), name).tolist() == [
        1,
        1,
        1.25,
        1.25,
    ]


@pytest.mark.parametrize("bits", range(2, 9))
def test_integers_are_their_codes(bits):
    name, top = f"uint{bits}", 2**bits - 1
    codes = np.arange(top + 1)
    np.testing.assert_array_equal(ag.decode(codes, name), codes)
    np.testing.assert_array_equal(ag.encode(codes[:-1] + 0.5, name), np.rint(codes[:-1] + 0.5))
    assert ag.encode([-np.inf, -1, -0.0, 1e9, np.inf], name).tolist() == [0, 0, 0, top, top]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_16_bit_scales_round_at_every_boundary(name):
    scale = FLOAT_SCALES[name]
    codes = np.arange(scale.max_code + 1)
    values = codes.astype(np.uint16).view(name).astype(float)
    assert values[-1] == ml_dtypes.finfo(name).max
    np.testing.assert_array_equal(scale.round(values, np.ceil), codes)
    above = scale.round(np.nextafter(values, np.inf), np.ceil)
    np.testing.assert_array_equal(above, [*codes[1:], codes[-1]])
    middles = (values[1:] + values[:-1]) / 2
    np.testing.assert_array_equal(scale.round(middles, np.rint), codes[:-1] + codes[:-1] % 2)


def test_limits_and_fields():
    assert (ag.ue4m3.max, ag.ue5m3.max, ag.e8m0.max) == (448, 114688, 2.0**127)
    assert (ag.ue4m3.min_positive, ag.ue5m3.min_positive) == (2.0**-9, 2.0**-17)
    assert (ag.ue4m3.exponent(0x78), ag.ue5m3.exponent(0xF8), ag.e8m0.exponent(0x7F)) == (
        15,
        31,
        127,
    )
    np.testing.assert_array_equal(
        ag.decode(range(128, 256), "ue4m3"), ag.decode(range(128), "ue4m3")
    )


def test_rounds_once_and_saturates():
    assert ag.decode(ag.encode([1.0625 + 2.0**-40, 464, 465, np.inf], "e4m3"), "e4m3").tolist() == [
        1.125,
        448,
        448,
        448,
    ]


def test_formats_that_look_alike():
    codes = [0x38, 0x7E, 0x7F, 0x80]
    np.testing.assert_array_equal(ag.decode(codes, "e4m3"), [1, 448, np.nan, 0])
    np.testing.assert_array_equal(ag.decode(codes, "e4m3fnuz"), [0.5, 224, 240, np.nan])


def test_packing_matches_known_bytes():
    assert ag.pack(ag.encode([0.5, 1, 1.5, 2, 3, 4, 6, 0], "e2m1"), 4).tobytes().hex() == "21436507"
    assert ag.pack([1, 17, 35, 56], 6).tobytes().hex() == "4134e2"


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [0, 1, 5, 16, 33])
def test_packing_is_a_little_endian_stream(bits, count):
    codes = np.random.default_rng(count).integers(0, 1 << bits, (3, count), np.uint8)
    data = ag.pack(codes, bits)
    for row, stream in zip(codes.tolist(), data, strict=True):
        assert int.from_bytes(stream.tobytes(), "little") == sum(
            c << bits * i for i, c in enumerate(row)
        )
    np.testing.assert_array_equal(ag.unpack(data, bits, count), codes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.encode([np.nan], "e2m1"), "NaN"),
        (lambda: ag.encode([1], "fp4"), "unknown number type"),
        (lambda: ag.decode([16], "e2m1"), "0..15"),
        (lambda: ag.decode([0.5], "e2m1"), "integers"),
        (lambda: ag.pack([64], 6), "0..63"),
        (lambda: ag.unpack([0], 6, 2), "do not hold"),
        (lambda: ag.Format("e8m0", "e8m0", 32), "element"),
        (lambda: ag.Format(replace(ag.e2m1, has_zero=False), "e8m0", 32), "have a zero"),
        (lambda: ag.Format(replace(ag.e2m1, bias=-1), "float32", 32), "not negative"),
        (lambda: ag.Format("e2m1", "e2m1", 32), "scale"),
        (lambda: ag.Format("e2m1", "e8m0", 0), "block"),
        (lambda: ag.encode([np.nan], "uint4"), "NaN"),
        (lambda: ag.decode([8], "uint3"), "0..7"),
        (lambda: ag.Format("e2m1", "float16", 32, zero_point=8), "zero_point needs an element"),
        (lambda: ag.Format("uint4", "e8m0", 32), "takes a scale of"),
        (lambda: ag.Format("uint4", "float16", 32, True), "no tensor_scale"),
        (lambda: ag.Format("uint4", "float16", 32, zero_point=16), "0 to 15"),
        (lambda: ag.Format("uint4", "float16", 32, superblock=48), "whole number of blocks"),
        (lambda: ag.Format("uint4", "float32", 32, superblock=64), "must be float16"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
