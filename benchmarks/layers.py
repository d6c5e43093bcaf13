"""Whole layers in MXFP4 on Hopper. Needs PyTorch, and vLLM and Humming for their figures.

Usage: python benchmarks/layers.py OUT.json [SECTION ...]
"""

import functools
import importlib.util
import statistics
import sys
from itertools import product
from typing import Any, NamedTuple

import torch
from report import write_report
from torch.nn.functional import linear, silu

import anygemm as ag
from anygemm.bench import Result, Rival, Timing, race
from anygemm.bench.weights import rebuilt
from anygemm.bench.workload import COLD_BYTES

TOKENS = (1, 8, 64, 512, 4096)
TYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}
GAIN = 3
"""The deviation of a product of normal rows, and of a bias. Some gates then reach the clamp."""
SKEW = 0.25
"""The deviation of the experts' mean logits, where a token's own logits have 1."""
CHECKED = 8
"""The number of rows of each result that are compared with float64."""
OUR_ERROR, PEER_ERROR = 2**-7, 2**-5
"""Peers round to bf16 more often than we do. One that is set up wrongly is far outside this."""
READING = "reading the weights"


def swiglu(gate, up):
    return silu(gate) * up


def clamped_gate(gate, up):
    gate = gate.clip(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clip(-7, 7) + 1)


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    is_gpt_oss: bool = False
    """Whether it has biases and the clamped gate."""


MODELS = (Model("gpt-oss-20b", 32, 4, 2880, 2880, True), Model("Qwen3-30B-A3B", 128, 8, 2048, 768))


class Projection(NamedTuple):
    weights: ag.QuantizedTensor
    """[..., N, K]."""
    values: torch.Tensor
    """The same in bf16, which holds them exactly."""
    bias: Any

    @classmethod
    def random(cls, shape, device, has_bias=False):
        like = {"dtype": TYPES[device], "device": device}
        weights = ag.quantize(
            torch.empty(shape, **like).normal_(0, GAIN / shape[-1] ** 0.5), "mxfp4"
        )
        bias = GAIN * torch.randn(shape[:-1], **like) if has_bias else None
        return cls(weights, weights.dequantize("bfloat16"), bias)

    def exact(self, x, expert=..., with_bias=True):
        result = x.double() @ self.values[expert].double().T
        return result + self.bias[expert] if with_bias and self.bias is not None else result


class Routing(NamedTuple):
    experts: torch.Tensor
    """[T, k] int32."""
    weights: torch.Tensor
    """[T, k] float32."""


class Layer:
    """A model's experts, with random weights. The gate's rows come first in `up`."""

    def __init__(self, model, device):
        self.model, self.device = model, device
        _, experts, _, hidden, intermediate, has_bias = model
        self.up = Projection.random((experts, 2 * intermediate, hidden), device, has_bias)
        self.down = Projection.random((experts, hidden, intermediate), device, has_bias)

    def routings(self, tokens):
        """Their first tokens share no expert, so that even one token finds its weights cold."""
        count, k, generator = self.model.experts, self.model.top_k, torch.Generator().manual_seed(0)
        skew, found = SKEW * torch.randn(count, generator=generator), []
        for first in torch.randperm(count, generator=generator).view(-1, k):
            logits, experts = (skew + torch.randn(tokens, count, generator=generator)).topk(k)
            experts[0] = first
            found.append(Routing(experts.int().to(self.device), logits.softmax(1).to(self.device)))
        return found

    def ours(self, x, routings):
        up, down = self.up.weights.mT, self.down.weights.mT
        options = {"up_bias": self.up.bias, "down_bias": self.down.bias}
        options["epilogue"] = clamped_gate if self.model.is_gpt_oss else "swiglu"
        return Rival(lambda i: ag.moe(x, up, down, *routings[i], **options), len(routings))

    def exact(self, x, routing, token):
        gated, total = clamped_gate if self.model.is_gpt_oss else swiglu, 0
        for expert, weight in zip(*(y[token].tolist() for y in routing), strict=True):
            hidden = gated(*self.up.exact(x[token], expert).chunk(2))
            total += weight * self.down.exact(hidden, expert)
        return total


layer_of = functools.lru_cache(1)(Layer)


def measured(function, points):
    return (function(*point) for point in points)


def sample(count):
    return torch.linspace(0, count - 1, min(count, CHECKED)).long().tolist()


def checked(name, result, exact):
    error = float((result - exact).abs().max() / exact.abs().max())
    limit = OUR_ERROR if name in ("anygemm", "bare products") else PEER_ERROR
    assert error < limit, f"{name} is off by {error:.2g} of the largest result"
    return error


def bare_products(layer, routings):
    """Gives a rival whose rows are already sorted, with no bias, gate or sum; and its error."""
    owners, projections = routings[0].experts.flatten().sort().values, (layer.up, layer.down)
    sizes = [r.experts.flatten().bincount(minlength=layer.model.experts).int() for r in routings]
    like = {"dtype": TYPES[layer.device], "device": layer.device}
    pairs = [(torch.randn(len(owners), p.weights.shape[-1], **like), p) for p in projections]

    def call(i):
        return [ag.grouped_gemm(x, p.weights.mT, sizes[i]) for x, p in pairs]

    rows, errors = sample(len(owners)), []
    for result, (x, p) in zip(call(0), pairs, strict=True):
        exact = torch.stack([p.exact(x[row], int(owners[row]), with_bias=False) for row in rows])
        errors.append(checked("bare products", result[rows], exact))
    return Rival(call, len(sizes)), max(errors)


def reading(layer, routings):
    """Gives a large copy, and the bytes of the experts in use over the bytes that it moves."""
    source, target = torch.randn(2, 1 << 27, device=layer.device)
    used = statistics.mean(len(r.experts.unique()) for r in routings) / layer.model.experts
    used *= layer.up.weights.nbytes + layer.down.weights.nbytes
    return Rival(lambda i: torch.neg(source, out=target)), used / (2 * source.nbytes)


def expert_layer(model, tokens, device="cuda"):
    layer = layer_of(model, device)
    x = torch.randn(tokens, model.hidden, dtype=TYPES[device], device=device)
    routings, rows, shares = layer.routings(tokens), sample(tokens), {}
    rivals = {"anygemm": layer.ours(x, routings)}
    if device == "cuda" and importlib.util.find_spec("vllm"):
        rivals |= importlib.import_module("vllm_experts").rivals(layer, x, routings)
    exact = torch.stack([layer.exact(x, routings[0], token) for token in rows])
    errors = {name: checked(name, rival.call(0)[rows], exact) for name, rival in rivals.items()}
    rivals["bare products"], errors["bare products"] = bare_products(layer, routings)
    if device == "cuda":
        rivals[READING], shares[READING] = reading(layer, routings)
    timings = {
        name: Timing(t * shares.get(name, 1), errors.get(name, 0))
        for name, t in race(rivals, device).items()
    }
    flops = 6 * tokens * model.top_k * model.hidden * model.intermediate
    return Result(f"{model.name}'s experts, {tokens} tokens", "", flops, timings)


def gated_mlp(m, hidden=4096, intermediate=14336, device="cuda"):
    up = Projection.random((2 * intermediate, hidden), device)
    down = Projection.random((hidden, intermediate), device)
    x = torch.randn(m, hidden, dtype=TYPES[device], device=device)
    count = 1 + COLD_BYTES // (up.weights.nbytes + down.weights.nbytes)
    ups, downs = ([rebuilt(p.weights).T for _ in range(count)] for p in (up, down))

    def ours(i):
        return ag.gemm(ag.gemm(x, ups[i], epilogue="swiglu"), downs[i])

    def theirs(i):
        """One copy of these weights is already several times the cache."""
        return linear(swiglu(*linear(x, up.values).chunk(2, 1)), down.values)

    rivals = {"anygemm": Rival(ours, count), "PyTorch": Rival(theirs)}
    exact = down.exact(swiglu(*up.exact(x).chunk(2, 1)))
    errors = {name: checked(name, rival.call(0), exact) for name, rival in rivals.items()}
    timings = {name: Timing(t, errors[name]) for name, t in race(rivals, device).items()}
    plan = ag.explain(x, ups[0], epilogue="swiglu").name
    return Result(f"Llama-8B's MLP, M = {m}", plan, 6 * m * hidden * intermediate, timings)


def experts():
    return measured(expert_layer, product(MODELS, TOKENS))


def mlp():
    return measured(gated_mlp, [(1,), (16,)])


SECTIONS = {f.__name__: f for f in (experts, mlp)}

if __name__ == "__main__":
    write_report(SECTIONS, *sys.argv[1:])
