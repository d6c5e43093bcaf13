"""Small products of kinds that other libraries have got wrong. Each runs on every solution."""

import mmap
import platform

import ml_dtypes
import numpy as np
import pytest
from guard_pages import fenced

import anygemm as ag
from anygemm.arrays import NUMPY, as_numpy
from anygemm.dispatch import context_for, to_numpy
from anygemm.formats import NumberType

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
X = np.array([[1, 2], [3, 4]], np.float32)


def row(format, values, scales, tensor_scale=None):
    """A quantized [1, K], from its elements' values and raw scales."""
    format = ag.FORMATS.get(format, format)
    grid, zero, planes = np.array([scales], format.scale_dtype), format.zero_point, {}
    if zero == "stored":
        zero, planes = 5, {"zero_points": np.full(grid.shape, 5, np.uint8)}
    codes = ag.encode([np.add(values, zero) if zero else values], format.element)
    return ag.QuantizedTensor.from_codes(codes, grid, format, tensor_scale, **planes)


def ones(k, dtype=np.float32, value=1):
    return np.full((1, k), value, dtype)


@pytest.fixture
def expect(device):
    """Checks `a @ b.T`."""

    def check(result, a, b, c=None, **options):
        a, b = (x.to(device) if isinstance(x, ag.QuantizedTensor) else x for x in (a, b))
        options = {"out_dtype": "float32", "device": device} | options
        for plan in ag.solutions(a, b.T, c, **options):
            d = ag.gemm(a, b.T, c, solution=plan, **options)
            np.testing.assert_array_equal(
                d.astype(float), np.broadcast_to(result, d.shape), plan.name
            )

    return check


def test_float_scales_are_not_rounded(expect):
    expect(288, row("fp8_block", [1] * 128, [1.5]), row("fp8_block", [1] * 128, [1.5]))


def test_extreme_scales_cancel(expect):
    expect(32, row("mxfp4", [1] * 32, [0]), row("mxfp4", [1] * 32, [254]))
    expect(2.0**127, *[row("mxfp8", [2**-9] * 32, [197])] * 2)
    expect(2.0**-125, *[row("mxfp8_e5m2", [2**15] * 32, [47])] * 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch sets flush-to-zero only on x86")
def test_flush_to_zero_in_the_caller(device):
    torch = pytest.importorskip("torch")
    a, b = (row("mxfp4", [1] * 32, [byte]).to(device) for byte in (0, 254))
    tiny = ones(1, value=2.0**-140)
    torch.set_flush_denormal(True)
    try:
        results = ag.gemm(a, b.T), ag.gemm(tiny, ones(1, value=2.0**100), device=device)
        is_still_set = (tiny * tiny.dtype.type(1)).view(np.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert results == (32, 2.0**-40) and is_still_set


@pytest.mark.parametrize(
    ("format", "nan", "fine", "value"), [("mxfp4", 255, 134, 128), ("nvfp4", 0x7F, 0xB8, 1)]
)
def test_nan_scale_spoils_its_row_alone(expect, format, nan, fine, value):
    codes, outer = ag.encode([[0] * 16, [1] * 16], "e2m1"), 1.0 if format == "nvfp4" else None
    a = ag.QuantizedTensor.from_codes(codes, np.uint8([[nan], [fine]]), format, outer)
    expect([[np.nan], [16 * value]], a, ones(16, BF16))


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_zero_times_infinity(expect, dtype):
    expect(np.nan, ones(8, dtype, 0), ones(8, dtype, np.inf))
    expect(np.nan, ones(8, dtype, np.inf), row("mxfp4", [0] * 8, [0]))


@pytest.mark.parametrize(
    ("value", "dtype", "result"),
    [(464, E4M3, 448), (465, E4M3, 448), (65519, "float16", 65504), (65520, "float16", np.inf)],
)
def test_overflow_of_the_result(expect, value, dtype, result):
    expect(result, ones(1, value=value), ones(1), out_dtype=dtype)


def test_no_narrow_intermediates(expect):
    expect(110.25, *[row("nvfp4", [6] * 16, [0x7E], 2.0**-10)] * 2, out_dtype="float16")
    expect(2048, *[ones(32, np.float16, 256)] * 2, alpha=2**-10, out_dtype="float16")
    expect(4096, *[ones(4096, BF16)] * 2, out_dtype=BF16)
    expect(1, *[ones(257, BF16)] * 2, ones(1, BF16, -256), out_dtype=BF16)
    expect(69631, *[np.array([[256] + [1] * 4095], E4M3)] * 2)
    expect(2049, np.eye(64, dtype=np.float32), np.full((64, 64), 2049, np.float32))
    expect(1 + 2**-7, np.array([[1 + 2**-8 + 2**-40]]), ones(1, np.float64), out_dtype=BF16)


def test_tensor_scales_past_float32(expect):
    a = row("nvfp4", [1], [0x38], 2.0**100)
    expect(2.0**60, a, a, alpha=2.0**-140)
    expect(2.0**60, ones(1, value=2.0**-120), a, alpha=2.0**80)


def test_int8_is_exact_and_wraps(expect):
    expect(16_790_289, *[ones(1041, np.int8, 127)] * 2, out_dtype="int32")
    expect(-(2**31), *[ones(131072, np.int8, -128)] * 2, out_dtype="int32")


@pytest.mark.parametrize(("dtype", "result"), [(E4M3, 32), (ml_dtypes.float8_e4m3fnuz, 8)])
def test_same_bytes_in_other_types(expect, dtype, result):
    expect(result, *[ones(32, np.uint8, 0x38).view(dtype)] * 2)


@pytest.mark.parametrize("padding", [0x00, 0xFF, 0x7F])
def test_tail_ignores_padding(expect, padding):
    def tensor(scales):
        data = np.full((1, 32), padding, np.uint8)
        data[0, :17] = [0x22] * 16 + [padding & 0xF0 | 2]
        return ag.QuantizedTensor.from_packed(data[:, :17], np.uint8([scales]), "mxfp4", (1, 33))

    expect(36, tensor([127, 129]), tensor([127, 127]))


def test_slice_across_blocks_is_refused():
    with pytest.raises(ValueError, match="cuts across blocks"):
        row("mxfp4", [1] * 64, [127, 129])[:, 16:48]


def test_splits_respect_blocks(expect):
    expect(2688, *[row("fp8_group", [1] * 384, [1, 2, 4])] * 2)
    expect(12800, *[row("fp8_group", [1] * 12800, [1] * 100)] * 2)
    expect(
        1_073_280,
        row("fp8_group", [1] * 16512, [1] * 129),
        row("fp8_group", [1] * 16512, range(1, 130)),
    )


def test_splits_add_in_float32_and_in_order(expect, device):
    a = np.zeros((1, 640), BF16)
    a[0, ::128] = 256, 1, 1, 1, 1
    expect(260, a, ones(640, BF16), out_dtype=BF16)
    a, b = np.random.default_rng(0).standard_normal((2, 8, 4096)).astype(BF16)
    options = {"device": device, "out_dtype": "float32"}
    splits = [
        plan
        for plan in ag.solutions(a, b.T, **options)
        if "split" in plan.name and "atomic" not in plan.name
    ]
    assert any(plan.name.endswith("split 5") for plan in splits)
    for plan in splits:
        assert len({ag.gemm(a, b.T, solution=plan, **options).tobytes() for _ in range(100)}) == 1


@pytest.mark.parametrize("format", ag.FORMATS.values(), ids=str)
def test_alpha_and_beta(expect, format):
    one = ag.encode(1, format.scale) if format.scale_dtype == np.uint8 else 1
    element, factor = (1.5, 4) if format.element == ag.int8 else (6, 1)
    scales = [one + 2 * (factor > 1)] * format.scales_shape((32,))[0]
    a = row(format, [element] * 32, scales, 1.0 if format.tensor_scale else None)
    expect(2307, a, a, ones(1), alpha=2, beta=3)
    expect(1152, a, a, ones(1, value=np.nan), beta=0)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, E4M3, np.complex64])
@pytest.mark.parametrize("size", [1, 200])
def test_zero_alpha_leaves_operands_unread(dtype, size, device):
    nans, c = np.full((size, size), np.nan, dtype), np.ones((size, size), np.float32)
    assert (ag.gemm(nans, nans, c, alpha=0, beta=2, device=device) == 2).all()
    assert (ag.gemm(nans, nans, c * np.nan, alpha=0, beta=0, device=device) == 0).all()


def test_empty_shapes(expect, device):
    expect(2, ones(0), ones(0), ones(1), beta=2)
    d = np.full((2, 2), np.nan, np.float32)
    assert not ag.gemm(X[:, :0], X[:0], d.copy(), beta=0, out=d, device=device).any()
    d[:] = 5
    ag.gemm(X[:0], X, out=d[:0], device=device), ag.gemm(X, X[:, :0], out=d[:, :0], device=device)
    assert (d == 5).all()


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_empty_groups(format, device):
    weights = np.ones((3, 32, 1), BF16)
    weights[1] = np.nan
    b = ag.quantize(weights, format, axis=-2) if format else weights
    assert (
        ag.grouped_gemm(np.ones((3, 32), BF16), b, [2, 0, 1], device=device).tolist() == [[32]] * 3
    )
    d = np.full((3, 1), np.nan, np.float32)
    ag.grouped_gemm(
        np.ones((3, 0), BF16), weights[:, :0], [2, 0, 1], [[1.0], [2], [3]], out=d, device=device
    )
    assert d.tolist() == [[1], [1], [3]]


class Memory:
    """Floats on a device, and views of them by offset and strides in elements."""

    def __init__(self, device, values):
        self._site = context_for(device, NUMPY)
        self._whole = self._site.bring(NUMPY.view(np.array(values, np.float32).ravel()))

    def __call__(self, offset, *strides, shape=(2, 2)):
        in_bytes = tuple(4 * stride for stride in strides)
        if self._site.device == "cpu":
            return np.ndarray(shape, np.float32, as_numpy(self._whole), 4 * offset, in_bytes)
        return self._site.memory.part(self._whole, 4 * offset, np.dtype("f4"), shape, in_bytes)

    def read(self):
        return to_numpy(self._whole).tolist()


@pytest.mark.parametrize(
    ("place", "result"),
    [
        ((3, -2, -1), [13, 20, 5, 8]),
        ((0, 0, 1), [7, 10, 7, 10]),
        ((0, 2, 0), [4, 6, 12, 18]),
        ((0, 1, 1), [7, 10, 11, 16]),
    ],
)
def test_odd_strides(place, result, device):
    x, d = Memory(device, X), Memory(device, [np.nan] * 4)
    ag.gemm(x(*place), x(0, 2, 1), out=d(0, 2, 1))
    assert d.read() == result


@pytest.mark.parametrize(
    ("place", "result"),
    [((1, 1, 3), [-1, 7, 15, -1, 10, 22]), ((5, -3, -1), [-1, 22, 15, -1, 10, 7])],
)
def test_misaligned_into_gaps(place, result, device):
    a, d = Memory(device, [np.nan, 1, 2, *[np.nan] * 63, 3, 4]), Memory(device, [-1] * 6)
    ag.gemm(a(1, 65, 1), Memory(device, X)(0, 2, 1), out=d(*place))
    assert d.read() == result


def test_broadcast_scale(expect):
    scales = np.broadcast_to(np.uint8(128), (1, 2))
    expect(
        128, ag.QuantizedTensor.from_codes(ag.encode(ones(64), "e2m1"), scales, "mxfp4"), ones(64)
    )


def test_overlap_gives_numpys_result(device):
    x = Memory(device, X)(0, 2, 1)
    d = Memory(device, X)
    ag.gemm(x, x, d(0, 2, 1), alpha=2, beta=3, out=d(0, 2, 1))
    assert d.read() == [17, 26, 39, 56]
    d = Memory(device, X)
    ag.gemm(d(0, 2, 1), x, out=d(0, 2, 1))
    assert d.read() == [7, 10, 15, 22]
    d = Memory(device, X)
    ag.gemm(x, x, d(0, 1, 2), out=d(0, 2, 1))
    assert d.read() == [8, 13, 17, 26]
    with pytest.raises(ValueError, match="overlaps itself"):
        ag.gemm(x, x, out=d(0, 0, 1))


def test_aligned_kernel_is_not_reused_for_a_misaligned_view(device):
    values = np.arange(64 * 64 + 1) % 7
    memory, d = Memory(device, values), Memory(device, values)
    for offset in (0, 1):
        a, matrix = (
            memory(offset, 64, 1, shape=(64, 64)),
            values[offset:][: 64 * 64].reshape(64, 64),
        )
        ag.gemm(a, a, out=d(offset, 64, 1, shape=(64, 64)))
        assert d.read()[offset:][: 64 * 64] == (matrix @ matrix).ravel().tolist()


def sparse_memory(size, device):
    """Bytes that cost nothing until they are touched, where the device allows."""
    torch = pytest.importorskip("torch")
    if device != "cpu":
        return torch.zeros(size, dtype=torch.uint8, device="cuda")
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, size, flags)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@pytest.mark.parametrize("rows", [32769, 65537])
def test_offsets_past_32_bits(rows, device):
    torch = pytest.importorskip("torch")
    memory = sparse_memory(rows * 65536 * 2, device)
    near = torch.ones(32, 32, dtype=torch.bfloat16, device=memory.device)

    def far(last_row, dtype=torch.bfloat16):
        matrix = memory.view(dtype).as_strided((rows, 32), (65536, 1)).zero_()
        matrix[-1] = last_row
        return matrix

    def close(last_row, dtype=torch.bfloat16):
        return far(last_row, dtype).contiguous()

    def mxfp4(codes, scales):
        return ag.QuantizedTensor.from_codes(codes, scales[:, :1], "mxfp4")

    for product in (
        lambda: ag.gemm(far(2), near),
        lambda: ag.gemm(near, far(2).T).T,
        lambda: ag.gemm(close(1), near, far(32)),
        lambda: ag.gemm(close(2), near, out=far(0)),
        lambda: ag.gemm(mxfp4(scales=close(127, torch.uint8), codes=far(4, torch.uint8)), near),
        lambda: ag.gemm(mxfp4(close(2, torch.uint8), far(128, torch.uint8)), near),
    ):
        d = product()
        assert (d[-1] == 64).all() and not d[:-1].any()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64])
def test_quantized_weights_past_4_gib(rows):
    torch = pytest.importorskip("torch")
    n, k = 66000, 65536
    codes = torch.zeros(n, 1, dtype=torch.uint8, device="cuda")
    codes[-1] = 0x40
    weights = ag.QuantizedTensor.from_codes(codes.expand(n, k), np.uint8(127), "mxfp8")
    d = ag.gemm(torch.ones(rows, k, dtype=torch.bfloat16, device="cuda"), weights.T)
    assert (d[:, -1] == 2 * k).all() and not d[:, :-1].any()


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_tails_before_an_unmapped_page(dtype):
    for size in range(1, 36):
        a, b, c, d = (fenced(np.full((size, size), value, dtype)) for value in (1, 2, 0, np.nan))
        for left, right in ((a, b), (a.T, b.T), (a, ag.quantize(b, "mxfp4").T)):
            assert (ag.gemm(left, right, c, out=d) == 2 * size).all()


def test_grouped_bias_that_is_also_the_result(device):
    """The first group's rows would overwrite the second group's bias."""
    held = context_for(device, NUMPY).bring(NUMPY.view(np.float32([[10], [20], [30]])))
    y = held.owner if device == "cpu" else held
    a, b = np.ones((3, 4), np.float32), np.ones((3, 4, 1), np.float32)
    ag.grouped_gemm(a, b, [2, 1, 0], y, out=y, device=device)
    assert to_numpy(held).tolist() == [[14], [14], [24]]


@pytest.mark.parametrize("where", ["sim:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_element_with_more_digits_than_e4m3(where):
    format = ag.Format(NumberType("e1m4", 1, 4, bias=0, max_code=0x1F), "e8m0", 32)
    a, b = row(format, [2.125] * 32, [127]).to(where), row(format, [1] * 32, [127]).to(where)
    for plan in ag.solutions(a, b.T, out_dtype="float16"):
        assert ag.gemm(a, b.T, out_dtype="float16", solution=plan) == 68
