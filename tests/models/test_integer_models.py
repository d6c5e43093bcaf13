"""Whole models with integer weights. The files are packed here, without their producers."""

import json

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import architectures
from safetensors.torch import load_file, save_file
from test_models import Auto, close, logits, random_model, with_values_of
from test_transformers import packed

import anygemm.torch as agt
from anygemm.torch import joining
from anygemm.transformers import AnygemmConfig

pytestmark = pytest.mark.filterwarnings("error:.*held dequantized")

GROUP = 32
FOUR_BITS = {"bits": 4, "group_size": GROUP}
SCHEMES = {
    "gptq": FOUR_BITS | {"quant_method": "gptq", "sym": False, "desc_act": True},
    "awq": FOUR_BITS | {"quant_method": "awq", "zero_point": True, "version": "gemm"},
    "auto-round": FOUR_BITS
    | {"quant_method": "auto-round", "sym": True, "packing_format": "auto_round:auto_gptq"},
}


def words(codes, order=range(8)):
    """Packs each run of eight along the last axis."""
    runs = codes.reshape(len(codes), -1, 8)[..., list(order)]
    return (runs << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def random_layer(method, n, k, seed):
    """Gives a layer's tensors, and its values as [N, K]."""
    codes, scales = torch.randint(16, (k, n)), (0.02 * torch.rand(k // GROUP, n) + 0.005).half()
    zeros = torch.randint(5, 12, scales.shape) if method != "auto-round" else 8 + 0 * scales.long()
    groups = torch.arange(k) // GROUP
    # Calibration leaves an expert that no token reaches in its natural order.
    if method == "gptq" and seed is not None:
        groups = groups[torch.randperm(k, generator=torch.Generator().manual_seed(seed))]
    parts = {"qweight": words(codes.T).T.contiguous(), "qzeros": words(zeros - 1)}
    if method == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        parts = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
    if method == "gptq":
        parts["g_idx"] = groups.int()
    return parts | {"scales": scales}, ((codes - zeros[groups]) * scales[groups].float()).T


def write(plain, folder, method, seed_of=lambda index, name: index):
    """Writes a checkpoint of the model's shape, and gives the dense model that it means."""
    plain.save_pretrained(folder / "dense")
    dense, stored = load_file(folder / "dense/model.safetensors"), {}
    is_k_by_n = plain.config.model_type == "gpt2"
    for index, (name, values) in enumerate(dense.items()):
        stem = name.removesuffix(".weight")
        is_linear = values.ndim == 2 and (".layers." in name or ".h." in name)
        if not is_linear or stem.endswith(".gate"):
            stored[name] = values
            continue
        seed = None if ".experts.0." in name else seed_of(index, name)
        parts, values = random_layer(method, *values.shape[:: -1 if is_k_by_n else 1], seed)
        dense[name] = (values.T if is_k_by_n else values).contiguous()
        stored |= {f"{stem}.{part}": x for part, x in parts.items()}
        if method == "gptq":  # AutoGPTQ saves a bias for every layer.
            stored.setdefault(f"{stem}.bias", torch.zeros(len(values), dtype=torch.float16))
    save_file(dense, folder / "dense/model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "dense/config.json").read_text())
    config["quantization_config"] = SCHEMES[method]
    (folder / "config.json").write_text(json.dumps(config))
    return Auto.from_pretrained(folder / "dense")


@pytest.mark.parametrize(
    ("method", "kind"),
    [*((x, kind) for x in SCHEMES for kind in ("llama", "mixtral")), ("gptq", "gpt2")],
)
def test_a_producers_model(method, kind, tmp_path, device):
    expected = logits(write(random_model(kind), tmp_path, method))
    model = agt.from_pretrained(tmp_path, device=device)
    close(logits(model), expected)
    assert len(packed(model)) == (8 if kind == "gpt2" else 14)
    model.save_pretrained(tmp_path / "saved")
    options = {"device_map": device}
    for other in (
        Auto.from_pretrained(tmp_path, quantization_config=AnygemmConfig(), **options),
        Auto.from_pretrained(tmp_path / "saved", **options),
    ):
        assert packed(other) == packed(model) and torch.equal(logits(other), logits(model))
    close(logits(agt.dequantize_(model)), expected)


def test_autogptqs_own_file_names(tmp_path):
    expected = logits(write(random_model("llama"), tmp_path, "gptq"))
    config = json.loads((tmp_path / "config.json").read_text())
    scheme = config.pop("quantization_config")
    del scheme["quant_method"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text(json.dumps(scheme))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    agt.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    close(logits(Auto.from_pretrained(tmp_path / "saved")), expected)


def test_a_pickled_gptq_model_is_refused(tmp_path):
    write(random_model("llama"), tmp_path, "gptq")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="from its safetensors"):
        Auto.from_pretrained(tmp_path, quantization_config=AnygemmConfig())


def test_fused_act_order_layers_are_cut_by_rows(tmp_path):
    if "hrm_text" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    dense = write(architectures.tiny_model("hrm_text", tmp_path / "plain"), tmp_path, "gptq")
    model = agt.from_pretrained(tmp_path)
    assert any(name.endswith("k_proj") for name in packed(model))
    close(architectures.logits(model), architectures.logits(dense))


def test_parts_that_differ_are_joined_exactly_or_not_at_all():
    values, rows = torch.randn(2, 3, 256), torch.tensor([4, 0, 5, 2])
    fixed, stored = ag.quantize(values[0], "int4"), ag.quantize(values[1], "int4_zp")
    whole = torch.cat([fixed.dequantize(), stored.dequantize()])
    assert torch.equal(joining.gathered([fixed, stored], rows).dequantize(), whole[rows])
    shuffled = joining.with_columns_at(stored, places := torch.randperm(256))
    assert torch.equal(shuffled.dequantize()[:, places], stored.dequantize())
    expected = torch.stack([fixed.dequantize(), shuffled.dequantize()])
    assert torch.equal(joining.stacked([fixed, shuffled]).dequantize(), expected)
    assert joining.gathered([fixed, shuffled], rows) is None
    assert joining.stacked([fixed, ag.quantize(values[1], "int8_row")]) is None


def test_llmcompressors_model(integer_exports):
    folder = integer_exports / "llmcompressor-w4a16-asym"
    model = agt.from_pretrained(folder)
    assert {model.get_submodule(x).weight.format.name for x in packed(model)} == {"int4_zp"}
    # The producer's logits are from weights and activations that were rounded to bfloat16.
    expected = torch.from_numpy(np.load(folder / "logits.npy"))
    assert architectures.error(architectures.logits(model), expected) < 0.01


def test_w8a8_leaves_activations_alone(tmp_path):
    plain, stored = random_model("llama"), {}
    for name, values in plain.state_dict().items():
        if name.endswith("_proj.weight"):
            scale = values.abs().amax(1, keepdim=True) / 127
            stored[name], stem = (values / scale).round().to(torch.int8), name[: -len("weight")]
            stored |= {f"{name}_scale": scale, f"{stem}input_scale": torch.ones(1)}
            stored[f"{stem}input_zero_point"] = torch.ones(1, dtype=torch.int8)
            values.copy_(stored[name] * scale)
        elif name != "lm_head.weight":
            stored[name] = values
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    byte = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "weights": byte | {"strategy": "channel"}}
    group["input_activations"] = byte | {"strategy": "tensor", "symmetric": False}
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    scheme |= {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    config = plain.config.to_dict() | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = agt.from_pretrained(tmp_path)
    assert len(packed(model)) == 14
    close(logits(model), logits(plain))


@pytest.mark.parametrize(
    ("format", "kind"), [("int4", "llama"), ("int4_zp", "mixtral"), ("int8_row", "gpt2")]
)
def test_quantizing_to_integers(format, kind, tmp_path, device):
    random_model(kind).save_pretrained(tmp_path / "plain")
    model = agt.quantize_(random_model(kind), format).to(device)
    expected = logits(with_values_of(model, random_model(kind)))
    assert 0 < architectures.error(expected, logits(random_model(kind))) < 0.5
    loaded = agt.from_pretrained(tmp_path / "plain", format, device=device)
    loaded.save_pretrained(tmp_path / "saved")
    for each in (model, loaded, agt.from_pretrained(tmp_path / "saved", device=device)):
        close(logits(each), expected)
        assert {each.get_submodule(x).weight.format.name for x in packed(each)} == {format}
