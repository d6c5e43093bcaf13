"""Whatever a loader does to stand-ins, a layer gets the values that real tensors would give it."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul

import anygemm as ag
from anygemm.problem.dynamic import bucket_bound
from anygemm.torch import joining
from anygemm.torch.interleaved import in_halves
from anygemm.vllm import assembly
from anygemm.vllm.experts import EPILOGUES
from anygemm.vllm.held import each_bucket
from anygemm.vllm.stand_ins import Source, Target

WHERE = torch.float32, torch.device("cpu")


def source_of(tensor):
    return Source("w", tensor.shape, *WHERE, packed=lambda: tensor, plain=tensor.dequantize)


def cut_and_fuse(target, a, b):
    target.data.narrow(0, 0, 40).copy_(a.narrow(0, 100, 40).narrow(1, 48, 96))
    target.data[40:].copy_(b.t()[48:144].chunk(8, 1)[5].t().contiguous())


def shuffle(target, a, b):
    target[:40].copy_(a[:40, :96])
    target[40:].copy_(b[:32, :96].view(2, 16, 96).transpose(0, 1).reshape(32, 96))


def change_a_source(target, a, b):
    target[:40].copy_(a[:40, :96])
    a.clone().zero_()
    a[3].mul_(2)
    target[40:].copy_(a[:32, :96])


def change_the_target(target, a, b):
    target.copy_(a[:72, :96])
    target.data[70:].zero_()


@pytest.mark.parametrize(
    ("load", "formats", "launches"),
    [
        (cut_and_fuse, ("nvfp4", "nvfp4"), 1),
        (cut_and_fuse, ("fp8_block", "fp8_block"), 1),
        (cut_and_fuse, ("int4_zp", "mxfp4"), 2),
        (shuffle, ("nvfp4", "nvfp4"), 0),
        (change_a_source, ("nvfp4", "nvfp4"), 0),
        (change_the_target, ("nvfp4", "nvfp4"), 0),
    ],
)
def test_loader(load, formats, launches):
    torch.manual_seed(0)
    tensors = [ag.quantize(torch.randn(256, 256), format) for format in formats]
    target, expected = Target("layer", (72, 96), *WHERE), torch.empty(72, 96)
    load(expected, *(x.dequantize() for x in tensors))
    load(target.parameter(), *(source_of(x).stand_in() for x in tensors))
    parts = [x.dequantize() for x in assembly.linear(target)] if target.pieces else []
    assert len(parts) == launches
    assert torch.equal(torch.cat(parts) if parts else assembly.dense(target), expected)


def test_a_transposed_weight_is_refused():
    source = source_of(ag.quantize(torch.ones(32, 32), "nvfp4"))
    with pytest.raises(ValueError, match="not oriented"):
        Target("layer", (32, 32), *WHERE).parameter().copy_(source.stand_in().t())


def test_act_order_is_not_cut():
    tensor = ag.quantize(torch.ones(8, 256), "int4_zp")
    source = source_of(joining.with_columns_at(tensor, torch.randperm(256)))
    target = Target("layer", (8, 128), *WHERE)
    target.parameter().copy_(source.stand_in()[:, :128])
    with pytest.raises(ValueError, match="act-order"):
        assembly.linear(target)


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_are_vllms(name):
    x, identity = 5 * torch.randn(4, 64), torch.eye(64)
    with set_current_vllm_config(VllmConfig()):
        theirs = {
            "silu": SiluAndMul,
            "gelu": GeluAndMul,
            "gelu_tanh": lambda: GeluAndMul("tanh"),
            "swigluoai": SwigluOAIAndMul,
        }[name]()
    halves = in_halves(x, 1) if name == "swigluoai" else x
    found = ag.gemm(halves, identity, epilogue=EPILOGUES[name])
    torch.testing.assert_close(found, theirs.forward_native(x), atol=1e-4, rtol=1e-5)


def test_every_bucket_is_reached():
    bounds = [bucket_bound(len(x), "cpu") for x in each_bucket(torch.empty(700, 1))]
    assert bounds == sorted({bucket_bound(m, "cpu") for m in range(1, 701)})
