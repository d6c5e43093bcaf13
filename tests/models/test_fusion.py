"""Gated MLPs and experts take few launches, and only where that changes nothing."""

import copy
import pickle
from contextlib import contextmanager

import numpy as np
import pytest

import anygemm as ag
from anygemm.conformance.cases import ACT_ORDER
from anygemm.conformance.data import block_values
from anygemm.dispatch import DeviceContext
from anygemm.runtime.compile import forget_plans

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import architectures
from test_models import Auto, close, logits, random_model, with_values_of
from transformers.activations import ACT2FN

import anygemm.torch as agt
from anygemm.torch.mlp import GatedMlp

nn = torch.nn


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def plans():
    """Gives a function that makes a call, and gives its result and the plans that it ran."""
    ran, runner = [], DeviceContext.runner

    def counting(context, plan, *others):
        run = runner(context, plan, *others)
        return lambda given: ran.append(plan.name) or run(given)

    def of(function, *arguments):
        ran.clear()
        return function(*arguments), list(ran)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DeviceContext, "runner", counting)
        forget_plans()
        yield of
    forget_plans()


class Mlp(nn.Module):
    def __init__(self, activation="silu", bias=False):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, 96, bias) for _ in range(2))
        self.down, self.act, self.limit = nn.Linear(96, 64, bias), ACT2FN[activation], 0.5

    def forward(self, x):
        return self.down(self.up(x).clamp(max=self.limit) * self.act(self.gate(x)))


def pair(plain, format="mxfp4", **options):
    ours = agt.quantize_(copy.deepcopy(plain), format, **options)
    return ours, with_values_of(ours, plain)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"])
def test_an_mlp_takes_two_launches(activation, plans, device):
    (ours, plain), x = pair(Mlp(activation, bias=True), "nvfp4"), 3 * torch.randn(2, 3, 64)
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        for scale in (1, 2, -1):  # The third call repeats the second's launches.
            found, ran = plans(twin.to(device), scale * x.to(device))
            assert len(ran) == 2 and isinstance(twin, Mlp)
            close(found.cpu(), plain(scale * x))
    assert type(agt.dequantize_(ours)) is Mlp
    close(ours.cpu()(x), plain(x))


@pytest.mark.parametrize(
    ("kind", "launches"),
    [("llama", 2), ("gemma3_text", 2), ("phi3", 2), ("falcon_h1", 3), ("bitnet", 3)],
)
def test_an_architectures_mlp(kind, launches, plans, tmp_path):
    ours, plain = pair(architectures.tiny_model(kind, tmp_path))
    name = next(x for x, _ in ours.named_modules() if x.endswith(("mlp", "feed_forward")))
    found, ran = plans(ours.get_submodule(name), x := torch.randn(3, 64))
    assert len(ran) == launches
    close(found, plain.get_submodule(name)(x))


def doubled(module, inputs, output):
    return 2 * output


@contextmanager
def a_global_hook():
    def hook(module, inputs, output):
        return 2 * output if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(hook):
        yield


CHANGES = {
    "hook": lambda x: x.up.register_forward_hook(doubled),
    "pre-hook": lambda x: x.gate.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "hook on the activation": lambda x: x.act.register_forward_hook(doubled),
    "wrapper": lambda x: setattr(x, "gate", nn.Sequential(x.gate, nn.Tanh())),
    "patched projection": lambda x: setattr(x.up, "forward", lambda y, f=x.up.forward: -f(y)),
    "another activation": lambda x: setattr(x, "act", nn.Tanh()),
    "another function": lambda x: setattr(x.act, "act", torch.tanh),
    "another constant": lambda x: setattr(x, "limit", 0.1),
    "written weight": lambda x: x.up.weight.data.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_late_change_is_followed(change, is_compiled):
    (ours, plain), x = pair(Mlp("gelu_pytorch_tanh")), torch.randn(3, 64)
    *_, before = (ours(x) for _ in range(3))
    CHANGES[change](ours), CHANGES[change](plain)
    call = torch.compile(ours, fullgraph=True, backend="eager") if is_compiled else ours
    close(call(x), plain(x))
    assert not torch.allclose(before, plain(x), atol=1e-3)


def test_fusing_returns_when_a_hook_goes(plans, monkeypatch):
    (ours, plain), x = pair(Mlp()), torch.randn(3, 64)
    with a_global_hook():
        close(ours(x), plain(x))
    with ours.down.register_forward_hook(doubled):
        found, ran = plans(ours, x)
    assert len(ran) == 2
    close(found, 2 * plain(x))
    monkeypatch.setattr(Mlp, "forward", lambda self, x: -x)
    close(ours(x), -x)


def test_projections_that_make_no_pair(plans):
    def act_order():
        planes = block_values((96, 64), ACT_ORDER, False, random)
        return ag.QuantizedTensor.from_codes(format=ACT_ORDER, **planes._asdict())

    x, random = torch.randn(3, 64), np.random.default_rng(0)
    for gate, up in (
        (ag.quantize(torch.randn(96, 64), "mxfp4"), ag.quantize(torch.randn(96, 64), "mxfp6")),
        [ag.quantize(torch.randn(96, 64), "mxfp4", axis=0) for _ in range(2)],
        [act_order() for _ in range(2)],
    ):
        ours, plain = pair(Mlp())
        ours.gate.weight, ours.up.weight = gate, up
        found, ran = plans(ours, x)
        assert len(ran) == 3
        torch.testing.assert_close(found, with_values_of(ours, plain)(x), rtol=1e-3, atol=1e-3)
    ours = pair(Mlp(), activations="mxfp4")[0]
    assert torch.equal(ours(x), Mlp.forward(ours, x))


def in_place(self, x):
    hidden = gate = self.gate(x)
    hidden *= self.up(x)
    return self.down(hidden * gate)


def activated_by_kind(act, x):
    return act(x) if isinstance(act, nn.Module) else x


def keeping(self, x):
    self.hidden = self.gate(x) * self.up(x)
    return self.down(self.hidden)


@pytest.mark.parametrize(
    "forward",
    [
        in_place,
        keeping,
        lambda self, x: self.down(self.gate(x) * self.up(x) * (1 + isinstance(x, torch.Tensor))),
        lambda self, x: self.down((((g := self.gate(x)) > 0) + (g > 0.1)) * self.up(x)),
        lambda self, x: self.down(self.gate(x) * self.up(x) * (1 + hasattr(self.up, "bias"))),
        lambda self, x: self.down(self.gate(x) * self.up(x) * getattr(self, "set_later", 1)),
        lambda self, x: self.down(activated_by_kind(self.act, self.gate(x)) * self.up(x)),
        lambda self, x: self.down(self.gate(x) * self.up(x)) + x,
        lambda self, x: self.down(self.gate(2 * x) * self.up(x)),
        lambda self, x: self.down(self.gate(x).softmax(-1) * self.up(x)),
        lambda self, x: self.down(self.gate(x) * self.up(x) * torch.arange(96)),
        lambda self, x: (self.down(self.gate(x) * self.up(x)),),
    ],
)
def test_other_math_is_left_alone(forward):
    ours, plain = pair(type("Odd", (Mlp,), {"forward": forward})())
    assert not isinstance(ours, GatedMlp)
    close(ours(x := torch.randn(3, 64)), plain(x))


def test_an_mlp_compiles_exports_and_has_gradients(plans, device):
    (ours, plain), x = pair(Mlp(bias=True)), torch.randn(5, 64, device=device)
    ours, plain = ours.to(device), plain.to(device)
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for rows in (x, x[:3]):
        found, ran = plans(compiled, rows)
        assert len(ran) == 2
        close(found, plain(rows))
    exported = torch.export.export(ours, (x,)).module()
    with torch.enable_grad():
        expected = torch.autograd.grad(plain(x.requires_grad_()).square().sum(), x)
        for call in (ours, compiled, exported):
            close(torch.autograd.grad(call(x).square().sum(), x), expected)
    ours.limit = plain.limit = 0.1
    close(compiled(x), plain(x))
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(ours(x), plain(x), rtol=0.05, atol=0.01)


def test_lora_on_one_projection():
    peft = pytest.importorskip("peft")
    found = []
    for model in pair(random_model("llama")):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        found.append(logits(peft.get_peft_model(model, config)))
    close(*found)


def experts_of(kind, format="mxfp4", folder=None):
    """Read from a folder, Mixtral's gate and up are a pair of layers."""
    if folder:
        random_model(kind).save_pretrained(folder)
    ours = agt.from_pretrained(folder, format) if folder else pair(random_model(kind), format)[0]
    plain = random_model(kind)
    for name, parameter in plain.named_parameters():
        if parameter.ndim == 3 and format != "nvfp4":
            is_transposed = plain.get_submodule(name.rpartition(".")[0]).is_transposed
            parameter.copy_(ag.quantize(parameter, format, axis=-1 - is_transposed).dequantize())
    plain = with_values_of(ours, plain) if format == "nvfp4" else plain
    return [x.model.layers[0].mlp.experts for x in (ours, plain)]


def routed(tokens=5, device="cpu"):
    # The scale takes gpt-oss's gate past its limit.
    given = 6 * torch.randn(tokens, 128), torch.rand(tokens, 12).topk(2)[1], torch.rand(tokens, 2)
    return [x.to(device) for x in given]


def near(found, expected):
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_experts_run_on_moe(kind, format, plans, device, tmp_path):
    ours, plain = experts_of(kind, format, tmp_path if format == "nvfp4" else None)
    given, other = routed(), experts_of(kind, "mxfp4", tmp_path if format == "nvfp4" else None)[0]
    other.load_state_dict(ours.state_dict())
    compiled = torch.compile(ours.to(device), fullgraph=True, backend="aot_eager")
    for call in (ours, compiled, other.to(device), pickle.loads(pickle.dumps(ours))):
        found, ran = plans(call, *(x.to(device) for x in given))
        assert ran == ["moe"]
        near(found, plain(*given))
    given = routed(device=device)
    near(torch.export.export(ours, tuple(given)).module()(*given), ours(*given))
    assert ours(*routed(0, device)).shape == (0, 128)


@pytest.mark.parametrize("format", ["mxfp4", "int4_zp", "fp8", "fp8_block"])
def test_interleaved_rows_are_seen_in_the_models_order(format, tmp_path):
    plain = random_model("gpt_oss").model.layers[0].mlp.experts
    holder = agt.quantize_(nn.Sequential(copy.deepcopy(plain)), format)
    expected = ag.quantize(plain.gate_up_proj.mT, format)
    ag.save(tmp_path / "state", holder.state_dict())
    layer = holder[0].gate_up_proj
    for weight in (layer.weight, ag.load(tmp_path / "state")["0.gate_up_proj.weight"]):
        assert weight.format == expected.format
        assert torch.equal(torch.as_tensor(weight.dequantize()), expected.dequantize())
    x, sizes = torch.randn(3, 128), torch.tensor([0, 3] + [0] * 10)
    close(layer(x, sizes), x @ expected.dequantize()[1].T + plain.gate_up_proj_bias[1])
    found = holder[0](*(given := routed()))
    near(found, agt.dequantize_(holder)[0](*given))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_that_must_not_be_fused(kind, plans):
    (ours, plain), given = experts_of(kind), routed()
    with ours.down_proj.register_forward_hook(doubled):
        near(ours(*given), 2 * plain(*given))
    with ours.gate_up_proj.register_forward_hook(lambda *_: None):
        found, ran = plans(ours, *given)
    assert "moe" not in ran
    near(found, plain(*given))
    with torch.autocast("cpu", torch.bfloat16):
        found, ran = plans(ours, *given)
    assert "moe" not in ran and found.dtype == torch.float32
    ours.down_proj.activations = ag.FORMATS["mxfp4"]
    assert "moe" not in plans(ours, *given)[1]
    ours.down_proj.activations, ours.gating.has_post_expert_norm = None, True
    ours.gating._apply_post_expert_norm = lambda rows, _: 3 * rows
    near(ours(*given), 3 * plain(*given))
    ours.gating.has_post_expert_norm = False
    for gating in (ours.gating, plain):
        gating.limit, gating.act_fn = 1.0, nn.Tanh()
    near(ours(*given), plain(*given))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("mixtral", lambda x: setattr(x, "act_fn", nn.Tanh())),
        ("mixtral", lambda x: x.act_fn.register_forward_hook(doubled)),
        ("mixtral", lambda x: setattr(x, "_apply_gate", lambda y: y.chunk(2, -1)[0])),
        ("gpt_oss", lambda x: setattr(x, "limit", x.limit / 8)),
    ],
)
def test_a_change_to_the_experts_gate_is_followed(kind, change):
    (ours, plain), given = experts_of(kind), routed()
    before = ours(*given)
    change(ours), change(plain)
    assert not torch.allclose(before, plain(*given), atol=1e-3)
    near(ours(*given), plain(*given))
    near(agt.dequantize_(nn.Sequential(ours))[0](*given), plain(*given))


@pytest.mark.parametrize("absent", [-1, 12])
def test_an_expert_of_another_rank_adds_nothing(absent, device):
    (ours, plain), (x, experts, weights) = experts_of("gpt_oss"), routed()
    expected = plain(x, experts, weights * (experts > 5))
    given = [y.to(device) for y in (x, experts.where(experts > 5, absent), weights)]
    near(ours.to(device)(*given), expected)
    near(ours._unfused(*given), expected)


def test_experts_without_a_gate(plans, tmp_path):
    plain = architectures.tiny_model("nemotron_h", tmp_path)
    ours = agt.from_pretrained(tmp_path, "mxfp4")
    found, ran = plans(architectures.logits, ours)
    assert "moe" in ran
    close(found, architectures.logits(architectures.rounded_like(ours, plain, "mxfp4")))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_graph_follows_new_routing(kind, no_old_graphs):
    ours, plain = experts_of(kind)
    ours, given, graph = ours.cuda(), routed(device="cuda"), torch.cuda.CUDAGraph()
    ours(*given)
    with torch.cuda.graph(graph):
        found = ours(*given)
    for held, new in zip(given, routed(), strict=True):
        held.copy_(new)
    graph.replay()
    near(found, plain(*(x.cpu() for x in given)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_whole_model_in_bfloat16(kind, tmp_path):
    random_model(kind).save_pretrained(tmp_path)
    ours = agt.from_pretrained(tmp_path, "mxfp4", head="int8_row", device="cuda", dtype="bfloat16")
    found = logits(ours).float()
    agt.dequantize_(ours).save_pretrained(tmp_path / "dense")
    expected = logits(Auto.from_pretrained(tmp_path / "dense", dtype=torch.float32))
    # Rounding may send a token to another expert, so the worst token does not count.
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
