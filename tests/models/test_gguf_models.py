"""Whole models from GGUF files."""

import json
import re

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
gguf = pytest.importorskip("gguf")

from test_models import Auto, close, logits
from test_transformers import packed

import anygemm.torch as agt
from anygemm.transformers import AnygemmConfig

pytestmark = pytest.mark.filterwarnings("error:.*held dequantized")

Type = gguf.GGMLQuantizationType
SIZES = {
    "block_count": 1,
    "context_length": 65536,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "vocab_size": 50,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "rope.dimension_count": 32,
    "rope.freq_base": 5e5,
}
ENDS = {"token_embd": (50, 64), "output_norm": (64,), "output": (50, 64)}
ATTENTION = {"attn_q": (128, 64), "attn_k": (64, 64), "attn_v": (64, 64), "attn_output": (64, 128)}
ATTENTION |= {"attn_norm": (64,), "ffn_norm": (64,)}
MLP = {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
EXPERTS = {f"{name}_exps": (4, *shape) for name, shape in MLP.items()} | {"ffn_gate_inp": (4, 64)}
MIXTURE = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 96}
QK_NORMS = {"attn_q_norm": (32,), "attn_k_norm": (32,)}
LINEAR_ATTENTION = {
    "attn_qkv": (256, 64),
    "attn_gate": (128, 64),
    "ssm_out": (64, 128),
    "ssm_norm": (32,),
    "ssm_alpha": (4, 64),
    "ssm_beta": (4, 64),
    "ssm_conv1d": (256, 4),
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "attn_norm": (64,),
    "post_attention_norm": (64,),
}
HYBRID = {
    "full_attention_interval": 2,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
    "rope.dimension_sections": [6, 5, 5, 0],
    "attention.layer_norm_rms_epsilon": 1e-6,
}
MODELS = {
    "llama": ({}, ATTENTION | MLP),
    "gemma2": ({}, ATTENTION | MLP | {"post_attention_norm": (64,), "post_ffw_norm": (64,)}),
    "qwen3moe": (MIXTURE, ATTENTION | QK_NORMS | EXPERTS),
    "qwen35": (HYBRID, LINEAR_ATTENTION | MLP),
}
TYPES = Type.Q4_0, Type.Q5_1, Type.Q8_0, Type.Q4_1, Type.Q5_0


def write(path, architecture="llama", fields=(), extra=(), types=TYPES, **options):
    """Writes random weights. Neighbouring matrices have different types."""
    more, layer = MODELS.get(architecture, MODELS["llama"])
    writer, random = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(0)
    for key, value in (SIZES | more | dict(fields)).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_token_list([str(i) for i in range(50)])
    shapes = {f"blk.0.{name}": shape for name, shape in layer.items()} | ENDS
    if architecture == "gemma2":  # Its output layer is always the embedding.
        del shapes["output"]
    for i, (name, shape) in enumerate(shapes.items()):
        values = random.normal("norm" in name or -name.endswith("ssm_a"), 0.1, shape)
        is_plain = len(shape) == 1 or name.endswith(("_inp", "conv1d"))
        type = Type.F32 if is_plain else types[i % len(types)]
        name = name if name.endswith(("ssm_a", "bias")) else f"{name}.weight"
        writer.add_tensor(name, gguf.quantize(values.astype(np.float32), type), raw_dtype=type)
    for name, (values, type) in dict(extra).items():
        writer.add_tensor(name, values, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def theirs(file, **options):
    return Auto.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32, **options)


def test_llama_cpps_q4_k_m(integer_exports, tmp_path, device, monkeypatch):
    file, expanded = integer_exports / "llama-Q4_K_M.gguf", []
    dequantize = ag.QuantizedTensor.dequantize
    monkeypatch.setattr(
        ag.QuantizedTensor, "dequantize", lambda x: expanded.append(x.shape) or dequantize(x)
    )
    model = agt.from_pretrained(file, device=device)
    assert not expanded and len(packed(model)) == 8
    assert isinstance(model.get_input_embeddings(), agt.Embedding)
    close(logits(model), logits(theirs(file)))
    assert model.generate(torch.tensor([[3]], device=model.device), max_new_tokens=2).numel() == 3
    model.save_pretrained(tmp_path)
    for other in (
        agt.from_pretrained(file.parent, gguf_file=file.name, device=device),
        theirs(file, quantization_config=AnygemmConfig(), device_map=device),
        Auto.from_pretrained(tmp_path, device_map=device),
    ):
        assert packed(other) == packed(model) and torch.equal(logits(other), logits(model))


@pytest.mark.parametrize(
    ("architecture", "layers", "unread"),
    [
        ("llama", 8, {}),
        ("gemma2", 8, {"query_pre_attn_scalar": 32}),
        ("qwen3moe", 8, {"moe_intermediate_size": 96}),
        ("qwen35", 9, {}),
    ],
)
def test_an_architecture(architecture, layers, unread, tmp_path):
    """`unread` is what transformers' own loader must be told, since it overlooks it in the file."""
    # transformers' loader for Qwen3.5 lacks the other types in some releases.
    types = [Type.Q8_0] if architecture == "qwen35" else TYPES
    file = write(tmp_path / "model.gguf", architecture, types=types)
    model = agt.from_pretrained(file, use_cache=False)
    close(logits(model), logits(theirs(file, use_cache=False, **unread)))
    assert len(packed(model)) == layers


def test_a_plain_file_is_quantized_as_it_is_read(tmp_path):
    file = write(tmp_path / "model.gguf", types=[Type.BF16])
    close(logits(agt.from_pretrained(file)), logits(theirs(file)))
    expected = logits(agt.quantize_(theirs(file), "int8_row"))
    close(logits(agt.from_pretrained(file, "int8_row")), expected)


def test_a_split_model_and_a_base_model(tmp_path):
    model = agt.from_pretrained(file := write(tmp_path / "whole.gguf"))
    write(tmp_path / "part.gguf", split_max_tensors=5)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    split = agt.from_pretrained(tmp_path / "part-00002-of-00003.gguf")
    assert torch.equal(logits(split), logits(model))
    (tmp_path / "adapter_config.json").unlink()
    base = transformers.AutoModel.from_pretrained(
        tmp_path, gguf_file=file.name, quantization_config=AnygemmConfig()
    )
    tokens = torch.arange(5)[None]
    assert torch.equal(base(tokens)[0], model.model(tokens)[0])


@pytest.mark.parametrize("kind", ["llama3", "longrope", "linear"])
def test_rotary_scaling_is_kept(kind, tmp_path):
    plain = 1 / 5e5 ** (np.arange(16) / 16)
    # This is the rule of Llama 3.1, which llama.cpp's converter works out into a tensor.
    smooth = np.clip((8192 * plain / (2 * np.pi) - 1) / 3, 0, 1)
    factors = 1 / ((1 - smooth) / 8 + smooth) if kind == "llama3" else np.linspace(1, 4, 16)
    options = {"extra": {"rope_freqs.weight": (factors.astype(np.float32), Type.F32)}}
    if kind == "linear":
        factors, options = 4, {"fields": {"rope.scaling.type": kind, "rope.scaling.factor": 4.0}}
    agt.from_pretrained(write(tmp_path / "a.gguf", **options)).save_pretrained(tmp_path / "saved")
    rotary = agt.from_pretrained(tmp_path / "saved").model.rotary_emb
    assert rotary.rope_type == kind and rotary.attention_scaling == 1
    np.testing.assert_allclose(rotary.inv_freq, plain / factors, 1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "falcon"}, "its architecture is falcon"),
        ({"extra": {"a.weight": (np.zeros((1, 18), np.uint8), Type.IQ4_NL)}}, "IQ4_NL"),
        ({"extra": {"blk.0.attn_q.bias": (np.ones(128, np.float32), None)}}, "has no place"),
        ({"fields": {"block_count": 2}}, "lacks 9 of the model's weights"),
        ({"fields": {"feed_forward_length": 64}}, "but the config makes it"),
        ({"fields": {"rope.scaling.type": "other"}}, "rope.scaling.type is 'other'"),
    ],
)
def test_refusals(options, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"(?s)model\.gguf.*{re.escape(cause)}"):
        agt.from_pretrained(write(tmp_path / "model.gguf", **options))
