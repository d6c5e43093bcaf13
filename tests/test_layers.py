"""`moe`, gated epilogues, `concatenate` and `take`, beyond what the conformance suite checks."""

import pickle

import numpy as np
import pytest

import anygemm as ag
from anygemm import offline
from anygemm.backends import experts as planner
from anygemm.backends import rewriting
from anygemm.conformance import LayerCase, check
from anygemm.conformance.cases import ACT_ORDER
from anygemm.conformance.data import Guarded, block_values, quantized
from anygemm.runtime.compile import forget_plans

torch = pytest.importorskip("torch")


def clamped(gate, up):
    gate = gate.clip(max=0.7)
    return gate * (1.702 * gate).sigmoid() * (up.clip(-0.7, 0.7) + 1)


def layer(tokens, device="cpu", dtype=torch.float32, count=6, top_k=3):
    generator = torch.Generator().manual_seed(tokens)

    def random(*shape):
        return (torch.randn(shape, generator=generator, dtype=torch.float64) / 4).to(device, dtype)

    return {
        "x": random(tokens, 96),
        "up": random(count, 96, 128),
        "down": random(count, 64, 96),
        "experts": torch.randint(-1, count, (tokens, top_k), generator=generator).to(device),
        "weights": random(tokens, top_k),
        "up_bias": random(count, 128),
        "down_bias": random(count, 96),
    }


def plain(x, up, down, experts, weights, up_bias, down_bias):
    hidden = clamped(
        *(torch.einsum("th,tkhi->tki", x, up[experts]) + up_bias[experts]).chunk(2, -1)
    )
    rows = torch.einsum("tki,tkih->tkh", hidden, down[experts]) + down_bias[experts]
    return (rows * torch.where(experts >= 0, weights, 0)[..., None]).sum(1)


def close(result, expected):
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=2e-5)


def test_a_function_of_two_values_is_the_gate(device):
    given = layer(37, device)
    close(ag.moe(**given, epilogue=clamped), plain(**given))
    x, w = given["x"], given["up"][0]
    close(ag.gemm(x, w, epilogue=clamped), clamped(*(x @ w).chunk(2, -1)))


def test_gradients_are_pytorchs():
    given = layer(9, dtype=torch.float64)
    leaves = [x.requires_grad_() for x in given.values() if x.is_floating_point()]
    seed = torch.randn(9, 96, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    expected = torch.autograd.grad(plain(**given), leaves, seed)
    for up in (given["up"], given["up"].chunk(2, -1)):
        result = ag.moe(**given | {"up": up}, epilogue=clamped)
        torch.testing.assert_close(torch.autograd.grad(result, leaves, seed), expected)


def test_a_tokens_bits_do_not_depend_on_the_run(device):
    given = layer(300, device, torch.bfloat16)
    given |= {name: ag.quantize(given[name].mT, "mxfp4").mT for name in ("up", "down")}
    first = ag.moe(**given)
    assert all(torch.equal(ag.moe(**given), first) for _ in range(5))


@pytest.mark.parametrize("tokens", [1, 20])
def test_an_unused_expert_or_weight_may_be_nan(tokens):
    given = layer(tokens)
    given["experts"][0, 1] = 2
    given["experts"][given["experts"] == 2] = -1
    expected = plain(**given)
    given["weights"][given["experts"] < 0] = torch.nan
    for name in ("up", "down", "up_bias", "down_bias"):
        given[name][2] = torch.nan
    close(ag.moe(**given, epilogue=clamped), expected)


@pytest.mark.parametrize("where", ["cpu", "sim:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", ["mxfp4", ag.Format("e4m3", "float32", (16, 64))], ids=str)
def test_many_tokens_go_in_parts_and_slices(monkeypatch, where, format):
    plans, plan = [], planner.plan
    monkeypatch.setattr(planner, "MAX_WORKSPACE", (1 << 20) + 90_000)
    monkeypatch.setattr(planner, "MIN_SLICE", 128)
    monkeypatch.setattr(planner, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    forget_plans()
    case = LayerCase("bfloat16", format, (131,), widths=(264, 48), biases=True)
    assert check(case, where) == []
    forget_plans()
    assert "66 tokens and 128 columns at a time" in plans[-1].plan.summary


@pytest.mark.parametrize("experts", [5, 40])
def test_a_gate_that_is_apart_may_go_in_parts(monkeypatch, experts):
    monkeypatch.setattr(rewriting, "MAX_WORKSPACE", 40_000)
    forget_plans()
    case = LayerCase("bfloat16", "mxfp4", (131,), experts, widths=(64, 35), biases=True)
    assert check(case, "cpu") == check(case, "sim:sm_90") == []
    forget_plans()


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
@pytest.mark.parametrize("tokens", [1000, 4096, 50_000])
def test_a_large_layer_keeps_to_the_workspace_limit(target, tokens):
    plan, scratch = offline.layer_plan(target, "float16", "mxfp4", (tokens, 32, 4, 2880, 2880))
    assert scratch + plan.workspace <= 64 << 20


def test_the_host_refuses_a_wrong_expert_and_a_gpu_skips_it(hopper):
    given = {name: x.numpy() for name, x in layer(5).items()}
    given["experts"][:2, 0] = -1
    expected = ag.moe(**given)
    for wrong in ((6, -2), (2**40, -(2**40))):
        given["experts"][:2, 0] = wrong
        with pytest.raises(ValueError, match=f"experts holds {wrong[1]}, but up has 6"):
            ag.moe(**given)
        there = Guarded.place(given["experts"], "r", hopper).array
        np.testing.assert_allclose(ag.moe(**given | {"experts": there}), expected, atol=1e-5)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_routing(no_old_graphs):
    given, graph = layer(40, "cuda"), torch.cuda.CUDAGraph()
    ag.moe(**given, epilogue=clamped)
    with torch.cuda.graph(graph):
        result = ag.moe(**given, epilogue=clamped)
    for experts in (given["experts"].flip(0), torch.full_like(given["experts"], 4)):
        given["experts"].copy_(experts)
        graph.replay()
        close(result, plain(**given))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("x", lambda x: x[None], r"must be \[T, H\]"),
        ("x", lambda x: ag.quantize(x, "mxfp4"), "x must be a NumPy.* not QuantizedTensor"),
        ("weights", lambda x: None, "weights must be a NumPy"),
        ("up", lambda x: [x] * 3, "up has 3 arrays"),
        ("up", lambda x: x.mT, r"need \.mT"),
        ("down", lambda x: x[1:], r"must be \[E, H, 2I\] and \[E, I, H\]"),
        ("experts", lambda x: x.float(), "experts is float32"),
        ("weights", lambda x: x[:, 1:], r"both must be \[T, k\]"),
        ("up_bias", lambda x: x[:, 1:], "up_bias"),
    ],
)
def test_bad_operands_are_named(name, change, words):
    given = layer(4)
    with pytest.raises((TypeError, ValueError), match=words):
        ag.moe(**given | {name: change(given[name])})


def test_a_gate_that_is_apart_keeps_to_the_limit_beside_a_copy_of_a():
    a, b = (ag.quantize(np.ones((n, 8192), np.float16), "mxfp8") for n in (4096, 1540))
    sizes, experts = [64] * 64, ag.quantize(np.ones((64, 16, 8192), np.float16), "mxfp4")
    for plan in (
        ag.explain(a, b.T, epilogue="swiglu", device="sim:sm_90"),
        ag.explain(a, experts.mT, group_sizes=sizes, device="sim:sm_90"),
    ):
        assert plan.workspace <= 64 << 20 and "tiled" not in plan.name


def test_a_large_batch_is_gated_a_few_rows_at_a_time():
    random = np.random.default_rng(0)
    x = random.standard_normal((32, 64, 8), np.float32)
    w = ag.quantize(random.standard_normal((32, 8200, 8), np.float32), "mxfp4").mT
    gate, up = np.split(ag.gemm(x, w), 2, axis=-1)
    assert np.allclose(ag.gemm(x, w, epilogue=np.maximum), np.maximum(gate, up), atol=1e-5)


def test_a_gate_needs_an_even_width():
    with pytest.raises(ValueError, match="as many of up's"):
        ag.gemm(np.ones((2, 3)), np.ones((3, 5)), epilogue="swiglu")


def nvfp4_parts():
    values = np.random.default_rng(0).standard_normal((56, 80), np.float32)
    return [ag.quantize(x * 9**i, "nvfp4") for i, x in enumerate(np.split(values, [32, 39]))]


def test_joined_parts_keep_their_tensor_scales_everywhere(tmp_path):
    parts = nvfp4_parts()
    joined = ag.concatenate([ag.concatenate(parts[:2]), parts[2]])
    whole = np.concatenate([x.dequantize("float64") for x in parts])
    ag.save(tmp_path / "w.safetensors", {"w": joined})
    for copy in (pickle.loads(pickle.dumps(joined)), ag.load(tmp_path / "w.safetensors")["w"]):
        assert np.array_equal(copy.dequantize("float64"), whole)
    assert np.array_equal(joined[30:41].dequantize("float64"), whole[30:41])
    assert np.array_equal(joined[35].dequantize("float64"), whole[35])
    assert ag.concatenate([parts[0], parts[0]]).format == ag.FORMATS["nvfp4"]
    with pytest.raises(ValueError, match="concatenate"):
        ag.quantize(whole, joined.format)


def test_experts_are_joined_along_n():
    parts = [ag.quantize(torch.randn(3, n, 64) * n, "nvfp4") for n in (16, 5)]
    whole = torch.cat([x.dequantize() for x in parts], dim=1)
    assert torch.equal(ag.concatenate(parts).dequantize(), whole)


def test_unlike_parts_are_refused():
    first, random = nvfp4_parts()[0], np.random.default_rng(0)
    for other in (first[:, :64], ag.quantize(np.ones((4, 80)), "mxfp4")):
        with pytest.raises(ValueError, match="must differ only in N"):
            ag.concatenate([first, other])
    orders = [
        quantized(block_values((4, 256), ACT_ORDER, False, random), ACT_ORDER, "cpu")[0]
        for _ in "ab"
    ]
    with pytest.raises(ValueError, match="permutations"):
        ag.concatenate(orders)


def test_take_refuses_a_wrong_row_or_gives_nan(hopper):
    tensor = nvfp4_parts()[0]
    assert tensor.take([]).shape == (0, 80)
    assert np.array_equal(tensor.take(3), tensor.dequantize()[3])
    with pytest.raises(IndexError, match="index 32 is outside"):
        tensor.take([0, 32])
    with pytest.raises(TypeError, match="rows is float64"):
        tensor.take([0.5])
    with pytest.raises(IndexError, match="no rows"):
        tensor[:0].to(hopper).take(Guarded.place(np.array([0]), "r", hopper).array)
    rows = Guarded.place(np.array([32, 5, -33, 2**40]), "r", hopper).array
    taken = tensor.to(hopper).take(rows)
    assert np.isnan(taken[[0, 2, 3]]).all()
    assert np.array_equal(taken[1], tensor.dequantize()[5])
