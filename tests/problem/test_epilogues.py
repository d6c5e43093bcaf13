import math

import numpy as np
import pytest

import anygemm as ag
from anygemm import reference

SPECIAL = [0, -0.0, 1e-30, -1e-30, 50, -50, 1e30, -1e30, np.nan]
X = np.concatenate([np.linspace(-9, 9, 1001), SPECIAL])

FUNCTIONS = {
    "polynomial": lambda x: 2 * x**3 - x / 4 + 1,
    "leaky": lambda x: x if x > 0 else 0.125 * x,
    "nested": lambda x: max(min(x, 6), -1) if abs(x) < 20 else 0,
    "where": lambda x: np.where((x > 1) & (x < 3), np.sqrt(np.abs(x)), np.clip(x, -2, 2)),
    "mask": lambda x: (x > 0) * np.maximum(x, 0.5),
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "log": np.log,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "power": lambda x: 1.5**x,
}


def applied(epilogue, dtype, device):
    x = X.astype(dtype)
    return x.astype(np.float64), ag.gemm(
        x[:, None], np.ones(1, dtype), epilogue=epilogue, device=device
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_functions_match_numpy(name, dtype, device):
    x, d = applied(FUNCTIONS[name], dtype, device)
    expected = np.array([FUNCTIONS[name](value) for value in x], float).astype(dtype)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(d, expected, rtol=32 * eps, atol=16 * eps * (name == "polynomial"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", reference.EPILOGUES)
@np.errstate(all="ignore")
def test_named_ones_keep_their_tails(name, dtype, device):
    x, d = applied(name, dtype, device)
    info = np.finfo(dtype)
    np.testing.assert_allclose(d, reference.EPILOGUES[name](x), rtol=256 * info.eps, atol=info.tiny)


def test_reference_matches_pytorch():
    torch = pytest.importorskip("torch")
    x, functional = torch.linspace(-5, 5, 101, dtype=torch.float64), torch.nn.functional
    peers = {
        "relu": x.relu(),
        "gelu": functional.gelu(x),
        "gelu_tanh": functional.gelu(x, approximate="tanh"),
        "silu": functional.silu(x),
    }
    for name, expected in peers.items():
        np.testing.assert_allclose(reference.EPILOGUES[name](x.numpy()), expected, atol=1e-14)


def test_changed_closure_is_seen():
    one, settings = np.ones((1, 1), np.float32), {"gain": 2}

    def epilogue(x):
        return x * settings["gain"]

    assert ag.gemm(one, one, epilogue=epilogue) == 2
    settings["gain"] = math.inf
    assert ag.gemm(one, one, epilogue=epilogue) == math.inf


def test_integers_stay_exact(device):
    a = np.full((1, 1041), 127, np.int8)
    assert ag.gemm(a, a.T, epilogue=lambda x: np.maximum(x - 2, 0), device=device) == 16_790_287
