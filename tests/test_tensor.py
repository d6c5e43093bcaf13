import copy
import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import QuantizedTensor

X = np.random.default_rng(0).standard_normal((3, 150, 261)).astype(np.float32)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_parts_rebuild_it(format, axis, device):
    tensor = ag.quantize(X, format, axis=axis).to(device)
    np.testing.assert_array_equal(
        tensor.packed(), ag.pack(tensor.codes(), tensor.format.element.bits)
    )
    scales, outer = tensor.scales(), tensor.tensor_scale
    for rebuilt in (
        QuantizedTensor.from_codes(tensor.codes(), scales, format, outer, axis=axis),
        QuantizedTensor.from_packed(tensor.packed(), scales, format, X.shape, outer, axis=axis),
        pickle.loads(pickle.dumps(tensor)),
        copy.deepcopy(tensor),
        tensor.to("cpu"),
    ):
        np.testing.assert_array_equal(rebuilt.dequantize(), tensor.dequantize())


def test_transposes_share_memory():
    tensor = ag.quantize(X[0], "mxfp4")
    np.testing.assert_array_equal(tensor.T.dequantize(), tensor.dequantize().T)
    np.testing.assert_array_equal(
        tensor.T.dequantize(), ag.quantize(X[0].T, "mxfp4", axis=0).dequantize()
    )
    assert tensor.T._view.pointer == tensor._view.pointer


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("mxfp6", 6.25),
        ("fp8_block", 8),
        ("int4", 4.125),
        ("int4_zp", 4.1875),
        ("int8_row", 8),
    ],
)
def test_size(format, bits, device):
    tensor = ag.quantize(np.ones((512, 1024), np.float32), format).to(device)
    assert bits <= 8 * tensor.nbytes / (512 * 1024) < bits * 1.01


@pytest.mark.parametrize(
    "index",
    [
        1,
        -1,
        np.s_[::-2],
        np.s_[1, 7],
        np.s_[:, 3:90:2],
        np.s_[..., 32:100],
        np.s_[2, ::-1, 256:],
        np.s_[0, 5:5],
    ],
    ids=str,
)
def test_indexing(index, device):
    tensor = ag.quantize(X, "nvfp4").to(device)
    np.testing.assert_array_equal(tensor[index].dequantize(), tensor.dequantize()[index])


def test_matmul_operator():
    tensor, x = ag.quantize(X[0], "mxfp6"), X[1]
    np.testing.assert_array_equal(x @ tensor.T, ag.gemm(x, tensor.T))
    np.testing.assert_array_equal(tensor @ x.T, ag.gemm(tensor, x.T))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (0, 2, 2)])
def test_empty(shape, device):
    tensor = ag.quantize(np.zeros(shape, np.float32), "nvfp4").to(device)
    assert tensor.dequantize().shape == tensor.codes().shape == shape


TENSOR = ag.quantize(X, "mxfp4")
CODES = np.zeros((2, 64), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.quantize(X, "fp4"), "unknown format"),
        (lambda: ag.quantize(X, "nvfp4", rule="floor"), "rule"),
        (lambda: ag.quantize(X, "mxfp4", axis=0), "axis"),
        (lambda: ag.quantize(X.astype(complex), "mxfp4"), "x is complex"),
        (lambda: ag.quantize(1.0, "mxfp4"), "scalar"),
        (lambda: TENSOR[..., 16:48], "cuts across blocks"),
        (lambda: TENSOR[3], "outside"),
        (lambda: TENSOR[[0, 1]], "integers, slices"),
        (lambda: TENSOR.T, "mT"),
        (lambda: TENSOR.dequantize("int8"), "dtype"),
        (lambda: np.asarray(TENSOR), "dequantize"),
        (lambda: QuantizedTensor.from_codes(CODES + 16, CODES[:, :2], "mxfp4"), "0..15"),
        (lambda: QuantizedTensor.from_codes(CODES, CODES[:, :3], "mxfp4"), r"need \(2, 2\)"),
        (lambda: QuantizedTensor.from_codes(CODES, np.ones((2, 2)), "mxfp4"), "pass bytes"),
        (lambda: QuantizedTensor.from_codes(CODES, CODES[:, :4], "nvfp4"), "needs a tensor_scale"),
        (lambda: QuantizedTensor.from_codes(CODES, CODES[:, :1], "fp8_row"), "float32"),
        (lambda: QuantizedTensor.from_packed(CODES, CODES[:, :2], "mxfp4", (2, 64)), "packs to"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call()
