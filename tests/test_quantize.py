import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm import reference
from anygemm.arrays import NUMPY, view
from anygemm.conformance.cases import ACT_ORDER, CUSTOM_FORMATS, Q4_K
from anygemm.dispatch import context_for, to_numpy
from anygemm.formats import blocks

EVERY_FORMAT = [
    *ag.FORMATS.values(),
    *CUSTOM_FORMATS,
    ag.Format("e4m3", "bfloat16", 128),
    ag.Format("uint2", "float32", 16),
    ag.Format("uint3", "float16", (3, 24), zero_point="stored"),
]
E8M0_RULES = ("floor", "even", "ceil", "rceil", "mse")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def quantize_on(device, x, format, **options):
    return ag.quantize(context_for(device, NUMPY).bring(NUMPY.view(x)), format, **options)


def host(array):
    return to_numpy(view(array, "array"))


def hard_matrix(dtype, shape=(2, 37, 150)):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape) * 2.0 ** random.integers(-12, 8, (*shape[:-1], 1))
    x[0, 1], x[0, 2, :32], x[0, 3] = 0, -0.0, np.round(x[0, 3] * 4) / 4
    x[0, 4] = np.arange(shape[-1]) / 16
    x[1, 5, 3], x[1, 6, 40], x[1, 7, -1] = np.nan, np.inf, -np.inf
    info = ml_dtypes.finfo(dtype)
    x[1, 8] = random.uniform(-1, 1, shape[-1]) * float(info.max)
    x[1, 9] = random.integers(-99, 99, shape[-1]) * float(info.smallest_subnormal)
    x[1, 10] *= 2.0**-120
    return x.astype(dtype)


def assert_matches_definition(device, x, format, rule):
    tensor, expected = quantize_on(device, x, format, rule=rule), blocks.quantize(x, format, rule)
    for name, plane in (tensor.planes() | {"codes": tensor.codes()}).items():
        bits = f"u{host(plane).itemsize}"
        np.testing.assert_array_equal(
            host(plane).view(bits), getattr(expected, name).view(bits), name
        )
    return tensor, blocks.dequantize(expected, format)


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=str)
def test_kernels_give_the_definitions_bits(format, device):
    assert_matches_definition(device, hard_matrix(np.float32), format, "mse")
    tensor, values = assert_matches_definition(
        device, hard_matrix(ml_dtypes.bfloat16), format, None
    )
    for dtype in map(np.dtype, (np.float64, np.float32, ml_dtypes.bfloat16)):
        np.testing.assert_array_equal(
            host(tensor.dequantize(dtype)).astype(float), reference.rounded(values, dtype)
        )


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4", "fp8_row", "int4_zp"])
@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_other_types_and_strides(name, dtype, device):
    assert_matches_definition(device, hard_matrix(dtype)[:, ::-1, ::2].mT, ag.FORMATS[name], None)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("mxfp4", None),
        ("mxfp4", "ceil"),
        ("mxfp6", "floor"),
        ("mxfp6_e3m2", None),
        ("mxfp8", None),
        ("mxfp8_e5m2", "even"),
        ("fp8_row", None),
        ("fp8_group", None),
        ("nvfp4", None),
    ],
)
def test_aligned_bfloat16_and_every_value_of_it(name, rule, hopper):
    x = hard_matrix(ml_dtypes.bfloat16, (2, 37, 2344))
    every = np.arange(1 << 16, dtype=np.uint16).view(x.dtype)
    x[0, 9:] = np.resize(every, (28, 2344))
    x[1, 11:] = np.resize(np.resize(every[0x3800:0x4400], (32, 99)).T, (26, 2344))
    for part in (x, x[1:, 11:]):
        tensor, values = assert_matches_definition(hopper, part, ag.FORMATS[name], rule)
        # The range of scales that it noted must send each product the right way.
        a = np.ones((1, 2344), x.dtype)
        d = host(ag.gemm(a, tensor.mT, out_dtype="float64"))
        assert not reference.product(a, values.mT).misses(d).any()


@pytest.mark.parametrize("length", [4104, 8200, 16424])
def test_long_rows_of_bfloat16(length, hopper):
    x = np.random.default_rng(0).standard_normal((3, length)).astype(ml_dtypes.bfloat16)
    x[0, -1], x[1, length // 2] = 9, -11
    assert_matches_definition(hopper, x, ag.FORMATS["fp8_row"], None)


def test_nvfp4_at_ties_and_under_any_tensor_scale(hopper):
    """Under a top of 21 * 2**n, ties are exact. Under others, they miss by a rounding."""
    tops = [0, 2**-133, 3 * 2**-128, 21 * 2**-126, 2**-110, 0.7, 1, 5.25, 7, 21 * 2.0**90, 3.38e38]
    random, x = np.random.default_rng(0), np.empty((len(tops), 2048, 16), np.uint16)
    for matrix, top in zip(x, np.array(tops, ml_dtypes.bfloat16).view(np.uint16), strict=True):
        # In steps of the last bit, of which a binade has 128.
        greatest = top - random.integers(0, 20 * 128, (2048, 1))
        matrix[:] = np.maximum(greatest - random.integers(0, 5 * 128, matrix.shape), 0)
        matrix[0, 0] = top
    x |= random.choice(np.uint16([0, 0x8000]), x.shape)
    values = x.view(ml_dtypes.bfloat16).reshape(-1, 32, 1024)
    assert_matches_definition(hopper, values, ag.FORMATS["nvfp4"], None)


@pytest.mark.parametrize("rule", E8M0_RULES)
def test_each_rule(rule, device):
    assert_matches_definition(device, hard_matrix(np.float32), ag.FORMATS["mxfp6_e3m2"], rule)


@pytest.mark.parametrize("simulated", ["sim:sm_90", "sim:gfx950"])
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("mxfp6", None),
        ("nvfp4", "mse"),
        ("fp8_block", None),
        ("int4_zp", "mse"),
        ("int8_row", None),
    ],
)
def test_simulated_kernels_give_the_definitions_bits(name, rule, simulated):
    assert_matches_definition(simulated, hard_matrix(np.float32), ag.FORMATS[name], rule)


@pytest.mark.parametrize(
    ("sample", "format", "rule"),
    [
        ("mxfp4", "mxfp4", "floor"),
        ("mxfp4-swizzled", "mxfp4", "rceil"),
        ("mxfp6-e2m3", "mxfp6", "floor"),
        ("mxfp6-e3m2", "mxfp6_e3m2", "even"),
        ("mxfp8-e4m3", "mxfp8", "floor"),
        ("mxfp8-e5m2", "mxfp8_e5m2", "ceil"),
        ("mxfp8-swizzled", "mxfp8", "rceil"),
    ],
)
def test_gives_torchaos_values(samples, sample, format, rule, device):
    source = np.load(samples / f"torchao-{sample}/source.npy")
    values = quantize_on(device, source, format, rule=rule).dequantize()
    np.testing.assert_array_equal(host(values), np.load(samples / f"torchao-{sample}/expected.npy"))


@pytest.mark.parametrize(
    ("format", "rule", "x", "byte", "values"),
    [
        ("mxfp4", "floor", [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], 127, [6, 0, 1, 1, 2, 2, 4, 4]),
        ("mxfp4", "floor", [4, 0.25 + 2**-25], 127, [4, 0.5]),
        ("mxfp6", "floor", [7.75, 0.0625, 0.1875], 127, [7.5, 0, 0.25]),
        ("mxfp6_e3m2", "floor", [30, 0.03125, 0.09375], 127, [28, 0, 0.125]),
        ("mxfp4", "floor", [8 - 2**-21, 0.5], 127, [6, 0.5]),
        ("mxfp4", "floor", [7, 0.5], 127, [6, 0.5]),
        ("mxfp4", "rceil", [7, 0.5], 128, [8, 0]),
        ("mxfp8", "floor", [500, 1], 127, [448, 1]),
        ("mxfp8", "rceil", [500, 1], 128, [512, 1]),
        ("mxfp4", "rceil", [96], 131, [96]),
        ("mxfp4", "rceil", [96 + 2**-17], 132, [96]),
        ("mxfp4", "floor", [2**-125, 2**-126, 2**-127], 0, [2**-125, 2**-126, 2**-127]),
        ("mxfp8", "floor", [2**-120, 2**-123], 0, [2**-120, 2**-123]),
        ("mxfp4", "floor", [2**-130], 0, [0]),
        ("mxfp4", "floor", [FLOAT32_MAX], 252, [6 * 2.0**125]),
        ("mxfp4", "floor", [np.nan, 1, 2], 255, [np.nan] * 3),
        ("mxfp4", "floor", [np.inf, 1, 2], 255, [np.nan] * 3),
    ],
)
def test_hard_blocks(format, rule, x, byte, values, device):
    tensor = quantize_on(device, np.array(x, np.float32), format, rule=rule)
    assert host(tensor.scales()).tolist() == [byte]
    np.testing.assert_array_equal(host(tensor.dequantize()), values)


def test_float16_in_and_out(device):
    tensor = quantize_on(device, np.array([60000, 10000], np.float16), "mxfp4", rule="floor")
    assert (host(tensor.scales()).tolist(), host(tensor.dequantize()).tolist()) == (
        [140],
        [49152, 8192],
    )
    for format, x, byte, values in (
        ("mxfp8_e5m2", [2**-10, 2**-11], 102, [2**-10, 2**-11]),
        ("mxfp4", [2**18, 2**15, 0], 143, [np.inf, 32768, 0]),
    ):
        tensor = quantize_on(device, np.array(x, np.float32), format, rule="floor")
        assert (host(tensor.scales()).tolist(), host(tensor.dequantize("float16")).tolist()) == (
            [byte],
            values,
        )


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=str)
def test_zeros_and_extremes_stay_finite(format):
    """On the definition, which the kernels match."""
    for rule in E8M0_RULES if format.scale == ag.e8m0 else (None, "mse"):
        for x in (
            np.zeros((2, 40)),
            np.array([[FLOAT32_MAX, -FLOAT32_MAX, 0]]),
            np.array([[1e-36, 5e-37, 0]]),
        ):
            values = blocks.dequantize(blocks.quantize(x.astype(np.float32), format, rule), format)
            assert np.isfinite(values.astype(np.float32)).all()
            assert not values[x == 0].any()


def test_nvfp4_tensor_scales(device):
    assert not host(quantize_on(device, np.zeros((2, 16), np.float32), "nvfp4").dequantize()).any()
    tiny = host(quantize_on(device, np.array([1e-36, 5e-37, 0], np.float32), "nvfp4").dequantize())
    np.testing.assert_allclose(tiny, [1e-36, 5e-37, 0], rtol=1e-5)
    tensor = quantize_on(device, np.array([5376], np.float32), "nvfp4")
    assert (host(tensor.tensor_scale), host(tensor.dequantize())) == (2, 5376)
    assert (
        ag.QuantizedTensor.from_codes([7], [1], "nvfp4", 1.0).to(device).dequantize() == 0.01171875
    )


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "nvfp4", "fp8_group"])
def test_mse_is_never_worse(name):
    x = np.random.default_rng(0).standard_t(4, (64, 256)).astype(np.float32)
    plain, best = (
        np.square(ag.quantize(x, name, rule=rule).dequantize() - x).sum(1) for rule in (None, "mse")
    )
    assert (best <= plain * (1 + 1e-6)).all() and best.sum() < plain.sum()


@pytest.mark.parametrize(
    ("format", "x", "scale", "zero", "codes"),
    [
        ("int4", [7, -8, 0.5, 1.5, 2.5, -0.5, 0], 1, 8, [15, 0, 8, 10, 10, 8, 8]),
        ("int4", [1, -16, 1 + 2**-23], 2, 8, [8, 0, 9]),
        ("int4", [7 + 2**-21, 3], 1 + 2**-7, 8, [15, 11]),
        ("int4", [2**-149], 2**-133, 8, [8]),
        ("int4", [0, -0.0], 0, 8, [8, 8]),
        ("int4_zp", [-3, 12, 0.5], 1, 3, [0, 15, 3]),
        ("int4_zp", [-2.5, 12.5], 1, 2, [0, 14]),
        ("int4_zp", [-3.5, 11.5], 1, 4, [0, 15]),
        ("int4_zp", [20, 30], 2, 0, [10, 15]),
        ("int4_zp", [-20, -30], 2, 15, [5, 0]),
        ("int8_row", [127, -128, 2.5], 1, 128, [255, 0, 130]),
        (ag.Format("uint4", "float16", 32), [-100, 15, 4], 1, 0, [0, 15, 4]),
        (ag.Format("uint4", "float16", 32, zero_point=15), [100, -15], 1, 15, [15, 0]),
        (ag.Format("uint4", "float16", 32, zero_point=8), [1e9, -1e9], 65504, 8, [15, 0]),
    ],
    ids=str,
)
def test_hard_blocks_of_integers(format, x, scale, zero, codes, device):
    tensor = quantize_on(device, np.array(x, np.float32), format)
    assert (host(tensor.scales()).item(), host(tensor.codes()).tolist()) == (scale, codes)
    assert host(tensor.dequantize()).tolist() == [(code - zero) * scale for code in codes]


@pytest.mark.parametrize("name", ["int4", "int4_zp", "int8_row"])
def test_integer_scales_are_the_least_that_clip_nothing(name, device):
    random = np.random.default_rng(0)
    x = random.standard_normal((500, 128)) + random.standard_normal((500, 1)) * 2
    x = (x * 2.0 ** random.integers(-60, 60, (500, 1))).astype(np.float32)
    tensor, format = quantize_on(device, x, name), ag.FORMATS[name]
    x, top, zero = x.astype(float), format.element.max_code, format.zero_point
    low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
    need = (high - low) / top if zero == "stored" else np.maximum(high / (top - zero), -low / zero)
    scales = host(tensor.scales())
    lesser = (scales.view(f"u{scales.itemsize}") - 1).view(scales.dtype).astype(float)
    scales = scales.astype(float)
    assert (lesser < need).all() and (need <= scales).all()
    if zero == "stored":
        np.testing.assert_array_equal(host(tensor.planes()["zero_points"]), np.rint(-low / scales))
    assert (np.abs(host(tensor.dequantize("float64")) - x) <= scales / 2).all()


@pytest.mark.parametrize("name", ["int4", "int8_row"])
@pytest.mark.parametrize("where", ["cpu", "sim:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_integer_ties_and_their_neighbours(name, where):
    """A float32 quotient would round some of the neighbours to the tie."""
    format, random = ag.FORMATS[name], np.random.default_rng(0)
    zero, sizes = format.zero_point, 2.0 ** random.uniform(-100, 100, (16, 1))
    scales = sizes.astype(format.scale_dtype).astype(float)
    x = ((random.integers(-zero, zero - 1, (16, 128)) + 0.5) * scales).astype(np.float32)
    x = (x.view(np.int32) + random.integers(-1, 2, x.shape, np.int32)).view(np.float32)
    x[:, :1] = -zero * scales
    codes = host(quantize_on(where, x, name).codes())
    np.testing.assert_array_equal(codes, np.rint(x / scales) + zero)


def test_a_side_without_codes_clips_however_far_it_reaches(hopper):
    x = np.array([15 * 2.0**-100, 2.0**-99, -1e38], np.float32)
    for sign, zero, codes in ((1, 0, [15, 2, 0]), (-1, 15, [0, 13, 15])):
        tensor = quantize_on(hopper, sign * x, ag.Format("uint4", "float32", 32, zero_point=zero))
        assert host(tensor.codes()).tolist() == codes


@pytest.mark.parametrize("name", ["int4", "int4_zp", "int8_row"])
@pytest.mark.parametrize("rule", [None, "mse"])
def test_integers_at_the_ends_of_float32(name, rule, device):
    rows = [[1, 1], [-1, -1], [1, -1], [1, -0.3], [np.nan, 1], [1, np.inf], [-np.inf, 0]]
    x = np.array(rows, np.float32) * FLOAT32_MAX
    values = host(quantize_on(device, x, name, rule=rule).dequantize())
    assert np.isnan(values[4:]).all()
    assert (np.abs(values[:4] - x[:4]) < FLOAT32_MAX / 7).all()


@pytest.mark.parametrize(
    ("name", "decibels"), [("int4", 0.8), ("int4_zp", 0.45), ("int8_row", 0.1)]
)
def test_mse_improves_every_block_of_integers(name, decibels):
    x = np.random.default_rng(0).standard_normal((500, 128)).astype(np.float32)
    plain, best = (
        np.square(ag.quantize(x, name, rule=rule).dequantize("float64") - x).sum(1)
        for rule in (None, "mse")
    )
    assert (best <= plain).all() and 10 * np.log10(plain.sum() / best.sum()) > decibels


def test_16_bit_scales_of_floats_round_once(device):
    """By way of float32, the last two would be ties."""
    x = 448 * np.array([[1 + 2**-8], [1 + 2**-8 + 2**-40], [1 + 3 * 2**-8 - 2**-40]])
    scales = quantize_on(device, x, ag.Format("e4m3", "bfloat16", 128)).scales()
    assert host(scales).astype(float).ravel().tolist() == [1, 1 + 2**-7, 1 + 2**-7]


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (Q4_K, "offset"),
        (ACT_ORDER, "permuted"),
        (ag.Format("uint6", "float16", 16, superblock=256), "superblock"),
    ],
    ids=str,
)
def test_formats_that_only_checkpoints_give_are_refused(format, cause):
    with pytest.raises(ValueError, match=f"cannot quantize to .* with {cause}="):
        ag.quantize(np.ones((2, 256)), format)
