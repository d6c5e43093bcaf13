"""Each checkpoint gives, in real vLLM, the log-probabilities of its dequantized weights."""

import pytest
import tiny_models
import torch
from engines import check, check_all_packed, engine, long
from peft import LoraConfig, get_peft_model
from vllm.lora.request import LoRARequest

import anygemm as ag
from anygemm.torch import from_pretrained

FLOATS = "nvfp4", "mxfp4", "mxfp6", "fp8_block"
CHECKPOINTS = {
    "nvfp4": [("compressed-tensors", "nvfp4")],
    "compressed-tensors": [("compressed-tensors", x) for x in FLOATS],
    "ours": [("ours", x) for x in (*FLOATS, "int4_zp")],
    "fp8": [("fp8", None)],
    "gptq": [("gptq", "in order")],
    "act-order": [("gptq", "act-order")],
    "awq": [("awq", None)],
    "mxfp4": [("mxfp4", None)],
}
RANKS = {
    "one": {},
    "traced": {"enforce_eager": False},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},
}
QUICK = [
    ("qwen3_moe", "nvfp4", "one"),
    ("gpt_oss", "mxfp4", "one"),
    ("qwen3_moe", "gptq", "tensor"),
]
LONG = [
    *[
        (kind, checkpoint, "one")
        for kind in tiny_models.MODELS
        for checkpoint in ("compressed-tensors", "ours", "fp8", "gptq", "act-order", "awq")
    ],
    ("gpt_oss", "mxfp4", "traced"),
    ("llama", "compressed-tensors", "tensor"),
    ("llama", "awq", "tensor"),
    ("gpt_oss", "ours", "tensor"),
    ("gpt_oss", "mxfp4", "expert"),
    ("qwen3_moe", "compressed-tensors", "expert"),
    ("llama", "ours", "pipeline"),
]


@pytest.mark.parametrize(
    ("kind", "checkpoint", "ranks"), [*QUICK, *(pytest.param(*x, marks=long) for x in LONG)]
)
def test_checkpoint(kind, checkpoint, ranks, tmp_path):
    # OpenAI quantized only the experts.
    only, dense = ("experts", ["attn"]) if checkpoint == "mxfp4" else ("_proj", [])
    reference = tiny_models.save(tmp_path, kind, CHECKPOINTS[checkpoint], only)
    with engine(tmp_path, **RANKS[ranks]) as llm:
        check(llm, reference)
        packed = check_all_packed(llm, but=dense)
    assert not [name for name in packed if name.endswith("parts.1")], "q, k and v are one launch"


def test_the_compiler_and_an_adapter(tmp_path):
    reference = tiny_models.save(tmp_path, "llama", CHECKPOINTS["nvfp4"])
    config = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(reference, config)
    adapted.save_pretrained(tmp_path / "adapter")
    with engine(tmp_path, enforce_eager=False, enable_lora=True, max_lora_rank=8) as llm:
        check(llm, adapted, lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))
        with adapted.disable_adapter():
            check(llm, adapted)


@pytest.mark.parametrize("kind", ["gpt_oss", pytest.param("qwen3_moe", marks=long)])
def test_quantizing_on_load(kind, tmp_path):
    reference = tiny_models.save(tmp_path, kind, [("plain", None)])
    for name, values in reference.named_parameters():
        if name.endswith(("gate_up_proj", "o_proj.weight")):
            is_turned = kind == "qwen3_moe" and values.ndim == 3
            tiny_models.rounded(values.mT if is_turned else values, "mxfp4")
    # A fused layer stays dense if any of its parts does.
    with engine(tmp_path, {"format": "mxfp4", "skip": ["down_proj", "k_proj"]}) as llm:
        check(llm, reference)
        assert len(check_all_packed(llm, but=["qkv_proj", "down"])) == 2
        with pytest.raises(ValueError, match="cannot reload"):
            llm.collective_rpc("reload_weights")


@long
def test_a_packed_embedding_and_output_layer(tmp_path):
    reference = tiny_models.save(tmp_path, "llama", [("ours", "nvfp4")], "_proj|embed|lm_head")
    with engine(tmp_path) as llm:
        check(llm, reference)


@long
@pytest.mark.parametrize("kind", tiny_models.MODELS)
def test_a_model_that_transformers_saved(kind, tmp_path):
    tiny_models.save(tmp_path / "plain", kind, [("plain", None)])
    model = from_pretrained(tmp_path / "plain", "nvfp4", dtype=torch.float32)
    model.save_pretrained(tmp_path / "packed")
    with engine(tmp_path / "packed") as llm:
        check(llm, model)
        check_all_packed(llm)


@long
def test_sixteen_bits(tmp_path):
    reference = tiny_models.save(tmp_path, "gpt_oss", [("ours", "mxfp4")])
    with engine(tmp_path, dtype="bfloat16") as llm:
        check(llm, reference, tolerance=0.3)


@long
def test_rounded_activations(tmp_path):
    reference = tiny_models.save(tmp_path, "llama", [("ours", "mxfp4")])
    for name, layer in reference.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, x: ag.quantize(x[0], "mxfp8").dequantize())
    with engine(tmp_path, {"activations": "mxfp8"}) as llm:
        check(llm, reference, tolerance=0.02)
