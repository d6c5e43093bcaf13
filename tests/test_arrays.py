"""Each library's arrays go in and come out, with no copy."""

import os

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.arrays import view
from anygemm.dispatch import to_numpy

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(-3, 4, shape).astype(np.float32) for shape in ((5, 64), (64, 24)))


def converter(library, device):
    module = pytest.importorskip(library)
    if library == "torch":
        return lambda x: module.from_numpy(x).to(device.replace("hip", "cuda"))
    if library == "jax":
        return lambda x: module.device_put(
            x, module.devices("cpu" if device == "cpu" else "gpu")[0]
        )
    return module.asarray


@pytest.fixture(
    params=[
        ("numpy", "cpu"),
        ("torch", "cpu"),
        ("jax", "cpu"),
        *(
            pytest.param((name, "cuda:0"), marks=pytest.mark.gpu)
            for name in ("torch", "cupy", "jax")
        ),
    ],
    ids="-".join,
)
def put(request):
    return converter(*request.param)


def host(array):
    return to_numpy(view(array, "array"))


def test_results_are_in_the_operands_library(put):
    a, b = put(A), put(B)
    weights = ag.quantize(b, "mxfp4", axis=0)
    both = ag.gemm(ag.quantize(a, "mxfp8"), weights)
    for d in (ag.gemm(a, b), ag.gemm(a, weights), a @ weights, both, ag.gemm(a, B)):
        assert type(d) is type(a) and view(d, "d").spec.device == view(a, "a").spec.device
        np.testing.assert_array_equal(host(d), A @ B)
    assert type(weights.dequantize()) is type(weights.codes()) is type(a)
    assert isinstance(ag.gemm(A, weights), np.ndarray)


def test_integer_planes_are_in_the_operands_library(put):
    codes, zero_points = (B + 3).astype(np.uint8), np.full((2, 24), 3, np.uint8)
    scales = RANDOM.choice([-2, 0.5, 3], (2, 24)).astype(np.float16)
    order, expected = RANDOM.permutation(64).astype(np.int32), np.empty_like(B)
    expected[order] = B * scales.repeat(32, 0)
    given = {"scales": scales, "zero_points": zero_points, "permutation": order[:, None]}
    format = ag.Format("uint3", "float16", 32, zero_point="stored", permuted=True)
    planes = {name: put(plane) for name, plane in given.items()}
    weights = ag.QuantizedTensor.from_codes(put(codes), format=format, axis=0, **planes)
    for name, plane in weights.planes().items():
        assert type(plane) is type(planes[name])
        np.testing.assert_array_equal(host(plane), given[name])
    np.testing.assert_array_equal(host(put(A) @ weights), A @ expected)

    made = ag.quantize(put(B), "int4_zp")
    again = ag.QuantizedTensor.from_packed(
        made.packed(), format="int4_zp", shape=B.shape, **made.planes()
    )
    assert type(again.dequantize()) is type(planes["scales"])
    np.testing.assert_array_equal(host(again.dequantize()), ag.quantize(B, "int4_zp").dequantize())


def test_writes_in_place(put):
    out = put(np.full((5, 24), np.nan, np.float32))
    if "jax" in type(out).__module__:
        with pytest.raises(ValueError, match="in place"):
            ag.gemm(put(A), put(B), out=out)
        return
    pointer = view(out, "out").pointer
    assert ag.gemm(put(A), put(B), out=out) is out and view(out, "out").pointer == pointer
    np.testing.assert_array_equal(host(out), A @ B)


def test_scalars_and_sizes_on_the_device(put):
    alpha, sizes = put(np.array(2, np.float32)), put(np.array([2, 3], np.int32))
    d = ag.grouped_gemm(put(A), put(np.stack([B, -B])), sizes, alpha=alpha)
    np.testing.assert_array_equal(host(d), np.vstack([2 * A[:2] @ B, -2 * A[2:] @ B]))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((2, 4), (4,)),
        ((4,), (2, 4, 3)),
        ((5, 2, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 1)),
    ],
)
def test_shapes_are_matmuls(a, b, device):
    a, b = (RANDOM.integers(-3, 4, shape).astype(np.float32) for shape in (a, b))
    quantized = ag.quantize(b, "mxfp4", axis=max(b.ndim - 2, 0))
    for right in (b, quantized):
        d = ag.gemm(a, right, np.ones(np.shape(a @ b), np.float32), device=device)
        assert d.shape == np.shape(a @ b) and (d == a @ b + 1).all()


@pytest.mark.parametrize(
    ("a", "b", "d"),
    [
        ("float16", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float64", "bfloat16", "float64"),
        ("float8_e5m2", "bfloat16", "bfloat16"),
        ("float8_e5m2", "float8_e5m2", "float32"),
        ("int8", "int8", "int32"),
        ("complex64", "float64", "complex128"),
        ("float16", "mxfp4", "float16"),
        ("int8", "mxfp4", "float32"),
        ("mxfp4", "mxfp4", "float32"),
    ],
)
def test_default_result_type(a, b, d):
    x = np.ones((2, 2))
    a, b = (ag.quantize(x, kind) if kind in ag.FORMATS else x.astype(kind) for kind in (a, b))
    assert f"-> {d}" in str(ag.explain(a, b, x.astype(np.int8)))


def test_unusual_numpy_arrays():
    unaligned = np.zeros(A.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(A.shape)
    unaligned[...] = A
    for a in (A.astype(">f4"), unaligned, A.tolist(), A.astype(ml_dtypes.bfloat16)):
        np.testing.assert_array_equal(ag.gemm(a, B), A @ B)


def test_lazy_torch_views():
    torch = pytest.importorskip("torch")
    a = torch.tensor([[1 + 2j, 3 - 1j]])
    assert ag.gemm(a.conj(), a.T).item() == 15
    assert ag.gemm(a.conj().imag, a.real.T).item() == 1


def test_autograd_sees_a_write():
    torch = pytest.importorskip("torch")
    x, saved = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (x * saved).sum()
    ag.gemm(torch.ones(2, 2), torch.ones(2, 2), out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.gpu
def test_operands_from_two_libraries_are_ordered():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a, b = torch.ones(64, 4096, device="cuda"), cupy.zeros((4096, 64), "float32")
    ag.gemm(a, b), b.fill(1), cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(50_000_000)
        b.fill(2)
        assert (ag.gemm(a, b) == 8192).all()


@pytest.mark.gpu
def test_tensors_are_not_moved_unasked():
    torch = pytest.importorskip("torch")
    a = torch.ones(2, 32, device="cuda")
    for b in (torch.ones(32, 2), ag.quantize(np.ones((2, 32)), "mxfp4").T):
        with pytest.raises(ValueError, match="b is on cpu"):
            ag.gemm(a, b)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1), (1, 2, 0)])
def test_jax_arrays_in_any_order(order):
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    stored = torch.tensor(values.transpose(order).copy()).permute(*np.argsort(order).tolist())
    assert np.array_equal(ag.gemm(jax.numpy.from_dlpack(stored), np.eye(4, dtype="f")), values)


def test_long_int8_sums_do_not_wrap_in_a_float_result(device):
    for k in (131_071, 131_072, 140_000):
        a = np.full((2, k), -128, np.int8)
        for dtype in ("float32", "float64"):
            assert (ag.gemm(a, a.T, out_dtype=dtype, device=device) == k * 128**2).all()
