"""Layers and gradients."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.cases import ACT_ORDER, INTEGER_FORMATS, Q4_K
from anygemm.conformance.data import block_values

torch = pytest.importorskip("torch")
agt = pytest.importorskip("anygemm.torch")
nn, close = torch.nn, torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def place(device):
    return device.replace("hip", "cuda")


def pair(format="mxfp6", **options):
    """A quantized model, and a plain one with the same values."""
    plain = nn.Sequential(nn.Linear(70, 96), nn.GELU(), nn.Linear(96, 33, bias=False))
    model = agt.quantize_(copy.deepcopy(plain), format, **options)
    for i in (0, 2):
        plain[i].weight.data = model[i].weight.dequantize()
    return model, plain


def gradients(model, x, call=None):
    x = x.clone().requires_grad_()
    y = (call or model)(x)
    return y, *torch.autograd.grad(y.square().sum(), (x, model[0].bias))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("shape", [(70,), (2, 3, 70), (0, 70)])
def test_values_and_gradients(format, shape, place):
    (model, plain), x = pair(format), torch.randn(shape)
    found = gradients(model.to(place), x.to(place))
    close(found, gradients(plain, x), check_device=False)
    with torch.no_grad():
        assert torch.equal(model(x.to(place)), found[0])
        close(model.cpu()(x), plain(x))


def test_activations_are_quantized_only_if_asked(place):
    (model, plain), x = pair(activations="mxfp8"), torch.randn(2, 5, 70)
    rounded = ag.quantize(x, "mxfp8").dequantize()
    close(model[0].to(place)(x.to(place)).cpu(), plain[0](rounded))
    assert gradients(model.to(place), x.to(place))[1].abs().min() > 0


def test_dtypes_and_autocast(place):
    (model, plain), x = pair(), torch.randn(4, 70, device=place)
    codes = model[0].weight.codes()
    with torch.autocast(torch.device(place).type, torch.bfloat16):
        y = model.to(place)[0](x)
    close(y, plain.to(place)[0](x.bfloat16().float()).bfloat16())
    assert model.to(torch.float16)(x.half()).dtype == model[0].bias.dtype == torch.float16
    assert torch.equal(model[0].weight.codes().cpu(), codes)


def test_state_dict_deepcopy_and_pickle(place, tmp_path):
    (model, _), x = pair("nvfp4"), torch.randn(4, 70)
    y, file = model(x), io.BytesIO()
    torch.save(model.to(place).state_dict(), file)
    ag.save(tmp_path / "w", model.state_dict())
    assert sum(x.nbytes for x in model.state_dict().values()) < 0.2 * 4 * (70 + 33) * 96
    file.seek(0)
    other, _ = pair()
    other.load_state_dict(torch.load(file))
    torch.save(model, tmp_path / "whole")
    twins = (
        other,
        copy.deepcopy(model).cpu(),
        torch.load(tmp_path / "whole", weights_only=False).cpu(),
    )
    assert all(torch.equal(twin(x), y) for twin in twins) and model[0].weight.device.startswith(
        place[:3]
    )
    assert np.array_equal(ag.load(tmp_path / "w")["0.weight"].codes(), other[0].weight.codes())
    with pytest.raises(RuntimeError, match="not quantized"):
        other.load_state_dict(pair()[1].state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        other.load_state_dict({})


def test_compiles_whole(place):
    (model, plain), x = pair(), torch.randn(4, 70)
    compiled = torch.compile(
        model.to(place), fullgraph=True, backend="aot_eager" if place == "cpu" else "inductor"
    )
    for rows in (x, x[:3], x.T.contiguous().T):
        close(
            gradients(model, rows.to(place), compiled), gradients(plain, rows), check_device=False
        )


def test_an_exported_program_opens(place, tmp_path):
    model, x = pair("mxfp4")[0].to(place), torch.randn(4, 70, device=place)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def integer_weight(shape, format, seed=0):
    planes = block_values(shape, format, False, np.random.default_rng(seed))
    return ag.QuantizedTensor.from_codes(format=format, **planes._asdict())


@pytest.mark.parametrize("format", [Q4_K, ACT_ORDER, INTEGER_FORMATS[6]], ids=str)
def test_a_layer_keeps_every_plane(format, place, tmp_path):
    weight, x = integer_weight((33, 300), format), torch.randn(4, 300)
    model, other = (
        nn.Sequential(agt.Linear(w, torch.ones(33)))
        for w in (weight, integer_weight((33, 300), format, 1))
    )
    plain = nn.Sequential(nn.Linear(300, 33))
    plain.load_state_dict({"0.weight": model[0].dequantize(), "0.bias": torch.ones(33)})
    model.to(place).bfloat16().half().float()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for call in (model, compiled):
        for found, expected in zip(
            gradients(model, x.to(place), call), gradients(plain, x), strict=True
        ):
            assert (found.cpu() - expected).norm() < 1e-5 * expected.norm()
    torch.save(model.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    torch.save(model, tmp_path / "whole")
    for twin in (other, copy.deepcopy(model), torch.load(tmp_path / "whole", weights_only=False)):
        assert twin[0].weight.format == format
        assert torch.equal(twin[0].dequantize().cpu(), plain[0].weight)
    x = x.to(place)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.gpu
def test_in_a_cuda_graph(no_old_graphs):
    model, x = pair(activations="fp8_row")[0].cuda(), torch.randn(4, 70, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, model(x))


def test_weights_from_anywhere(place):
    whole = ag.quantize(
        np.random.default_rng(0).standard_normal((3, 64, 40), np.float32), "mxfp4"
    ).to(place)
    for weight in (whole[0], whole[2], whole[1].T):
        x = torch.randn(2, weight.shape[1], device=place, requires_grad=True)
        expected = x @ torch.as_tensor(weight.dequantize(), device=place).T + 1
        close(agt.Linear(weight, np.ones(len(weight), np.float32))(x), expected)


def test_weights_are_held_once():
    weight = ag.quantize(np.ones((64, 64), np.float32), "mxfp4")
    layer = agt.Linear(weight)
    assert layer._data.data_ptr() == layer.weight._view.pointer == weight._view.pointer


def test_modules_that_use_the_weight_themselves():
    plain, x = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True).eval(), torch.randn(2, 5, 64)
    model = agt.quantize_(copy.deepcopy(plain), "mxfp4")
    for name in ("linear1", "linear2"):
        getattr(plain, name).weight.data = getattr(model, name).weight.dequantize()
    with torch.no_grad():
        close(model(x), plain(x))
        close(nn.functional.linear(x, model.linear1.weight, model.linear1.bias), plain.linear1(x))
        close(x @ model.linear1.weight.T, x @ plain.linear1.weight.T)


def test_what_is_left_alone():
    shared = nn.Linear(32, 32)
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 32),
            "tied": nn.Linear(32, 9),
            "a": shared,
            "b": shared,
            "c": nn.Linear(32, 32),
        }
    )
    model.tied.weight = model.table.weight
    agt.quantize_(model, "mxfp4", skip="c")
    assert [name for name, x in model.items() if isinstance(x, agt.Linear)] == ["a", "b"]
    assert model.a is model.b
    with pytest.raises(TypeError, match="from_float"):
        agt.quantize_(shared, "mxfp4")


def doubles(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3), (3, 4), (4,)),
        ((3,), (3,), ()),
        ((2, 2, 3), (3,), (2, 1)),
        ((3,), (2, 3, 2), (2,)),
        ((2, 1, 2, 3), (2, 3, 2), (1, 2)),
    ],
)
def test_gemm_gives_gradients(shapes, dtype):
    def product(a, b, c, alpha, beta):
        return ag.gemm(a, b, c, alpha=alpha, beta=beta)

    assert torch.autograd.gradcheck(product, doubles(*shapes, (), (1,), dtype=dtype))


def mixed(x):
    return np.sqrt(x) + x**x if x > 0 else np.tanh(x) / (2 - x) ** 3 + np.clip(abs(x), 0.5, 2)


def smooth(x):
    return np.log1p(np.square(x)) - np.expm1(-x.sigmoid()) * x.erf() + np.log(2 + np.exp(x))


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "gelu_tanh", "silu", mixed, smooth])
def test_gradients_through_an_epilogue(epilogue):
    def product(a, b, c):
        return ag.gemm(a, b, c, alpha=0.5, beta=-2, epilogue=epilogue)

    assert torch.autograd.gradcheck(product, doubles((3, 2), (2, 4), (4,)))
    if epilogue == "silu":
        assert torch.autograd.gradgradcheck(product, doubles((3, 2), (2, 4), (4,)))


def test_grouped_gradients():
    def product(a, b, c, alpha, beta):
        return ag.grouped_gemm(a, b, [2, 0, 3], c, alpha=alpha, beta=beta, epilogue="silu")

    assert torch.autograd.gradcheck(product, doubles((6, 3), (3, 3, 2), (3, 2), (), ()))


def test_gradients_past_a_quantized_operand(place):
    w = ag.quantize(torch.randn(40, 64, device=place), "mxfp4")
    x = torch.randn(5, 64, device=place, requires_grad=True)
    for product in (lambda w: x @ w.T, lambda w: w @ x.T, lambda w: x @ w[3]):
        found, expected = (
            torch.autograd.grad(product(y).square().sum(), x) for y in (w, w.dequantize())
        )
        close(found, expected, rtol=1e-4, atol=1e-3)
    with pytest.raises(ValueError, match="out cannot be given"):
        ag.gemm(x, w.T, out=torch.empty(5, 40, device=place))


SHARDS = """
import sys, numpy, pytest, torch, torch.distributed as dist, anygemm as ag
from anygemm.conformance.cases import ACT_ORDER, Q4_K
from anygemm.conformance.data import block_values
from torch.distributed.device_mesh import init_device_mesh
from anygemm.torch import Linear, ShardedLinear

dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)

def results(layer, x):
    y = layer(x)
    return y, *torch.autograd.grad(y.square().sum(), x)

for format, hidden in (("mxfp4", 150), ("nvfp4", 150), ("fp8_block", 300), ("fp8_block", 100)):
    up = Linear.from_float(torch.nn.Linear(200, hidden), format)
    down = Linear.from_float(torch.nn.Linear(hidden, 50), format)
    x = torch.randn(2, 3, 200, requires_grad=True)
    for by in ("rows", "columns"):
        sharded = ShardedLinear(up, mesh, by)
        torch.testing.assert_close(results(sharded, x), results(up, x))
        assert sharded.part.weight.nbytes < 0.75 * up.weight.nbytes or hidden == 100
    parts = [ShardedLinear(x, mesh, by, local=True) for x, by in ((up, "rows"), (down, "columns"))]
    torch.testing.assert_close(*(results(torch.nn.Sequential(*m), x) for m in (parts, (up, down))))

for format in (Q4_K, ACT_ORDER):
    planes = block_values((520, 768), format, True, numpy.random.default_rng(0))
    layer = Linear(ag.QuantizedTensor.from_codes(format=format, **planes._asdict()))
    x = torch.randint(-2, 3, (3, 768)).double().requires_grad_()
    for by in ("rows", "columns"):
        sharded = ShardedLinear(layer, mesh, by)
        torch.testing.assert_close(results(sharded, x), results(layer, x))
        assert sharded.part.weight.nbytes < 0.75 * layer.weight.nbytes
with pytest.raises(ValueError, match="act-order"):
    ShardedLinear(layer, mesh, "columns", local=True)

# The partial sums are 257 and -256. In bfloat16 they would cancel.
x = torch.zeros(64, dtype=torch.bfloat16)
x[0], x[1], x[32] = 256, 1, -256
assert ShardedLinear(Linear(ag.quantize(torch.ones(1, 64), "mxfp4")), mesh, "columns")(x) == 1
dist.destroy_process_group()
"""


def test_shards_over_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [
        subprocess.Popen([sys.executable, "-c", SHARDS, tmp_path / "store", rank]) for rank in "01"
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_gradient_beside_a_numpy_operand():
    a = torch.ones(2, 3, dtype=torch.complex128, requires_grad=True)
    ag.gemm(a, np.full((3, 4), 1j)).imag.sum().backward()
    assert (a.grad == 4).all()


def test_hooks_and_parametrizations():
    plain = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    nn.utils.parametrizations.weight_norm(plain[1])
    nn.utils.spectral_norm(plain[2])
    plain[3].forward = lambda x: x
    plain[0].register_buffer("gain", torch.tensor(3.0))
    plain[0].register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    handle = plain[0].register_forward_hook(lambda layer, inputs, y: layer.gain * y)
    x, bias = torch.randn(4, 32), plain[0].bias
    model = agt.quantize_(plain, "mxfp4")
    assert [isinstance(layer, agt.Linear) for layer in model] == [True, False, False, False]
    expected = nn.functional.linear(x + 1, model[0].weight.dequantize(), bias)
    close(model[0](x), 3 * expected)
    handle.remove()
    close(model[0](x), expected)


def test_a_weight_reads_as_a_tensor_and_a_write_makes_it_dense():
    for write in (
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[:].view(-1).mul_(2),
        lambda weight: weight.detach().mul_(2),
        lambda weight: setattr(weight, "data", weight * 2),
    ):
        layer, x = pair()[0][2], torch.randn(4, 96)
        values = layer.weight.dequantize()
        assert torch.equal(layer.weight.float().view(-1) + 0, torch.cat([layer.weight]).view(-1))
        layer.weight.data.clone().zero_()
        assert isinstance(layer.weight, ag.QuantizedTensor)
        write(layer.weight)
        assert type(layer) is nn.Linear and torch.equal(layer.weight, 2 * values)
        close(layer(x), x @ (2 * values).T)


def right_or_refused(work, expected):
    try:
        found = work()
    except (TypeError, RuntimeError):
        return
    close(found, expected)


@pytest.mark.parametrize("kind", ["gemm", "layer", "frozen layer"])
@pytest.mark.filterwarnings("ignore")
def test_transforms_are_right_or_refused(kind):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = agt.Linear(ag.quantize(torch.randn(32, 32), "mxfp8"), torch.zeros(32))
    layer.requires_grad_(kind == "layer")
    w, (x, t) = layer.weight.dequantize().T, torch.randn(2, 3, 32)

    def ours(v):
        return v * v + (ag.gemm(v, w) if kind == "gemm" else layer(v)).sin()

    def dual(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent

    for transform in (
        dual,
        lambda f: torch.func.jvp(f, (x,), (t,))[1],
        lambda f: torch.func.grad(lambda v: f(v).sum())(x),
        lambda f: torch.func.hessian(lambda v: f(v).sum())(x[0]),
        lambda f: torch.func.vmap(f)(x),
        lambda f: torch.func.functionalize(f)(x),
        lambda f: torch.jit.trace(f, x, check_trace=False)(t),
        lambda f: make_fx(f)(x)(t),
        lambda f: make_fx(f, pre_dispatch=True)(x)(t),
        lambda f: [torch.compile(f, backend="aot_eager")(v) for v in (x, t)],
    ):
        right_or_refused(lambda f=transform: f(ours), transform(lambda v: v * v + (v @ w).sin()))
    if kind != "gemm":
        close(make_fx(ours)(x)(t), ours(t))


def test_a_parameter_in_an_epilogue():
    x, gain = torch.randn(4, 4), nn.Parameter(torch.tensor(2.0))
    with pytest.raises(TypeError, match="needs a gradient"):
        ag.gemm(x, x, epilogue=lambda v: v * gain)
    with torch.no_grad():
        close(ag.gemm(x, x, epilogue=lambda v: v * gain), 2 * x @ x)


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_memory():
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    x, w = torch.ones(4, 32), ag.quantize(torch.ones(4, 32), "mxfp4")
    freed, short = x.clone()[1:], x.clone()
    freed.untyped_storage().resize_(0), short.untyped_storage().resize_(64)
    fake, masked = FakeTensorMode().from_tensor(x), torch.masked.masked_tensor(x, x > 0)
    for bad in (freed, short, fake, masked, TwoTensor(x, x), torch._efficientzerotensor(4, 32)):
        for call in (lambda v: ag.gemm(v, w.T), lambda v: ag.quantize(v, "mxfp4")):
            with pytest.raises(TypeError, match="memory"):
                call(bad)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for call in (lambda: ag.gemm(x, w.T), lambda: ag.gemm(w, w.T), w.dequantize):
            with pytest.raises(TypeError, match="faked"):
                call()
