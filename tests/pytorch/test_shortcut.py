"""A layer repeats its last launch only for a call that would get the same one."""

from functools import partial

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import anygemm.torch as agt
from anygemm.torch import operators

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture
def warm(device):
    """A layer that has learned its input, and that input."""
    torch.manual_seed(0)
    layer = agt.Linear.from_float(torch.nn.Linear(64, 32, device=device), "mxfp4")
    x = torch.randn(4, 64, device=device)
    with torch.no_grad():
        layer(x), layer(x)
        yield layer, x


def expected(layer, x):
    y = x.double() @ layer.dequantize().double().T
    return (y if layer.bias is None else y + layer.bias).to(x.dtype)


def test_it_is_taken_until_plans_are_forgotten(warm, monkeypatch):
    layer, x = warm
    monkeypatch.setattr(operators, "product", None)
    layer.bias.data = layer.bias + 1
    close(layer(2 * x), expected(layer, 2 * x))
    ag.set_num_threads(ag.get_num_threads())
    with pytest.raises(TypeError, match="not callable"):
        layer(x)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x[:3],
        lambda x: x.double(),
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x.flatten(), x[0]])[1:257].view(4, 64),
        torch._neg_view,
    ],
)
def test_another_input(warm, other):
    layer, x = warm
    for each in (other(x), other(x), other(x), x):
        close(layer(each), expected(layer, each))


def test_another_weight_or_bias(warm):
    layer, x = warm
    for name, value in (
        ("weight", ag.quantize(torch.randn(32, 64).to(x), "mxfp4")),
        ("weight", ag.quantize(torch.randn(32, 64).to(x), "mxfp6")),
        ("bias", torch.nn.Parameter(layer.bias.bfloat16())),
        ("bias", None),
        ("bias", torch.nn.Parameter(torch.ones(32).to(x))),
    ):
        setattr(layer, name, value)
        for _ in range(3):
            close(layer(x), expected(layer, x))
    layer.activations = ag.FORMATS["mxfp4"]
    close(layer(x), expected(layer, ag.quantize(x, "mxfp4").dequantize()))


def test_another_mode(warm):
    layer, x = warm
    with torch.enable_grad():
        assert layer(x).requires_grad
    with torch.autocast(x.device.type, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    close(make_fx(layer)(x)(2 * x), expected(layer, 2 * x))
    close(torch.jit.trace(layer, x, check_trace=False)(2 * x), expected(layer, 2 * x))
    with forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        layer(forward_ad.make_dual(x, x))
    if not x.is_cpu:
        with pytest.raises(ValueError, match="move it"):
            layer(x.cpu())
    x.untyped_storage().resize_(16)
    with pytest.raises(TypeError, match="no memory"):
        layer(x)
