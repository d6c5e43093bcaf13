"""Integer weights load to their producers' values, and others read those that we write."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from conftest import DATA, unpacked
from test_checkpoints import LAYER, RANDOM, WEIGHTS, changed, on_host, raw, write

import anygemm as ag
from anygemm import reference
from anygemm.checkpoints import ggml
from anygemm.checkpoints.converting import Conversion

OVERFLOWED = "autogptq-overflowed"
SAMPLES = sorted(
    {x.partition("/")[0] for x in zipfile.ZipFile(DATA / "integer-checkpoints.zip").namelist()}
    - {OVERFLOWED}
)
KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


@pytest.fixture(scope="session")
def integers(tmp_path_factory):
    return unpacked("integer-checkpoints", tmp_path_factory)


def parts_of(folder):
    """Gives a sample's arrays, its config, and its values."""
    config = json.loads(next(folder.glob("*.json")).read_text())
    arrays, values = raw(folder / "model.safetensors"), np.load(folder / "expected.npy")
    return arrays, config.get("quantization_config", config), values


def only_layer(folder):
    (weights,) = ag.load(folder).values()
    return weights


def write_gguf(path, kind, shape):
    """Writes random bytes as blocks, with every float16 finite. Gives gguf's values for them."""
    gguf = pytest.importorskip("gguf")
    type = gguf.GGMLQuantizationType[kind]
    data = RANDOM.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, type), np.uint8)
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[type][1])
    blocks[:, [-1] if kind == "Q6_K" else [1, 3]] &= 0xBF
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w.weight", data, raw_dtype=type)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return gguf.dequantize(data, type)


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_loads_exactly(integers, name):
    checkpoint, expected = ag.load(integers / name), np.load(integers / name / "expected.npy")
    ((key, weights),) = checkpoint.items()
    assert key.endswith("down.weight" if "gguf" in name else f"{LAYER}.weight")
    assert checkpoint.entries[key].format == weights.format
    np.testing.assert_array_equal(weights.dequantize(), expected, strict=True)


@pytest.mark.parametrize("name", ["awq", "gptq-v1-actorder", "gguf-q6_k"])
def test_sample_multiplies_on_its_device(integers, name, device):
    (weights,), values = ag.load(integers / name, device).values(), only_layer(integers / name)
    x = RANDOM.standard_normal((5, weights.shape[1]), np.float32)
    exact = reference.product(x, values.dequantize("float64").T)
    assert weights.device == device and not exact.misses(on_host(ag.gemm(x, weights.T))).any()


@pytest.mark.parametrize("kind", KINDS)
def test_ggufs_experts_with_every_bit_random(kind, tmp_path):
    expected = write_gguf(tmp_path / "m.gguf", kind, (2, 5, 768 if "K" in kind else 96))
    np.testing.assert_array_equal(only_layer(tmp_path).dequantize(), expected)


def test_every_ggml_type_has_its_name():
    for type in pytest.importorskip("gguf").GGMLQuantizationType:
        if type in ggml.BLOCK_TYPES:
            assert ggml.BLOCK_TYPES[type].name == type.name
        elif type not in ggml.DTYPES:
            assert f"type {type.name} is not supported" in ggml.refusal(type.value)


@pytest.mark.parametrize("kind", KINDS)
def test_ggufs_weights_stay_small(kind, tmp_path):
    write_gguf(path := tmp_path / "m.gguf", kind, (64, 4096))
    assert only_layer(path).nbytes < 1.1 * path.stat().st_size


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 128), (4, 32), (4, 128), (8, 4096)])
def test_gptqs_weights_stay_small(bits, group, tmp_path):
    arrays = {
        "a.qweight": np.zeros((4096 * bits // 32, 256), np.int32),
        "a.qzeros": np.zeros((4096 // group, 256 * bits // 32), np.int32),
        "a.scales": np.ones((4096 // group, 256), np.float16),
        "a.g_idx": RANDOM.permutation(np.arange(4096, dtype=np.int32) // group),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False}
    weights = only_layer(write(tmp_path, arrays, config))
    assert weights.nbytes < 1.1 * sum(x.nbytes for x in arrays.values())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gptq-sym", {"zero_point": 8}),
        ("autoround-3bit-sym", {"zero_point": 4}),
        ("gptq-v2", {"zero_point": "stored"}),
        ("gptq-v1-actorder", {"zero_point": "stored", "permuted": True}),
    ],
)
def test_formats_hold_no_more_than_the_data_needs(integers, name, options, tmp_path):
    arrays, config, values = parts_of(integers / name)
    for claims in ({}, {"sym": True, "desc_act": f"{LAYER}.g_idx" in arrays}):
        weights = only_layer(write(tmp_path, arrays, config | claims))
        assert weights.format.options == options
        np.testing.assert_array_equal(weights.dequantize(), values)


def test_gptq_v1s_zero_of_0(integers, tmp_path):
    with pytest.raises(ValueError, match="zero point of 0, which GPTQ v1 cannot store"):
        only_layer(integers / OVERFLOWED)
    arrays, config, _ = parts_of(integers / "gptq-v1-actorder")
    with pytest.raises(ValueError, match="zero point of 0"):
        only_layer(write(tmp_path, arrays, config | {"meta": None}))
    # In the top of a word it has no neighbour to harm.
    arrays[f"{LAYER}.qzeros"] = np.full((3, 4), 0xF6543210, np.uint32).view(np.int32)
    zeros = only_layer(write(tmp_path, arrays, config | {"meta": None})).planes()["zero_points"]
    assert zeros[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, 0] * 4


def test_three_bits_from_gptqmodel_6(integers, tmp_path):
    arrays, config, values = parts_of(integers / "autoround-3bit-sym")
    fours = np.uint32([0x24924924, 0x49249249, 0x92492492])
    arrays[f"{LAYER}.qzeros"] = np.tile(fours - fours[[0, 2, 1]], (3, 1)).view(np.int32)
    config |= {"quant_method": "gptq", "meta": {"quantizer": "gptqmodel:6.0.3"}}
    np.testing.assert_array_equal(only_layer(write(tmp_path, arrays, config)).dequantize(), values)


def test_awqs_older_config(integers, tmp_path):
    shutil.copy(integers / "awq/model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    old = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(old))
    expected = np.load(integers / "awq/expected.npy")
    np.testing.assert_array_equal(only_layer(tmp_path).dequantize(), expected)


HEAD = {"bits": 8, "group_size": -1}


@pytest.mark.parametrize(
    "change",
    [
        {"lm_head": True, "dynamic": {"-:.*norm": {}, "+:head": {"bits": 2}, "+:lm_": HEAD}},
        {"quant_method": "auto-round", "extra_config": {"lm_head": HEAD, "a": {"bits": 16}}},
        {"quant_method": "auto-round", "extra_config": {"_h.ad": HEAD | {"sym": None}}},
    ],
)
def test_overrides_for_one_layer(integers, tmp_path, change):
    body, config, body_values = parts_of(integers / "gptq-sym")
    head, _, head_values = parts_of(integers / "gptq-8bit-channel")
    arrays = body | {name.replace(LAYER, "lm_head"): x for name, x in head.items()}
    plain = {"lm_head.bias": np.float16(range(32)), "a.weight": np.ones((2, 2), np.float16)}
    loaded = ag.load(write(tmp_path, arrays | plain, config | change))
    np.testing.assert_array_equal(loaded[f"{LAYER}.weight"].dequantize(), body_values)
    np.testing.assert_array_equal(loaded["lm_head.weight"].dequantize(), head_values)
    assert all(np.array_equal(loaded[name], x) for name, x in plain.items())


def test_experts_share_a_format_though_one_is_in_order(integers, tmp_path):
    arrays, config, _ = parts_of(integers / "gptq-v1-actorder")
    ordered = arrays | {f"{LAYER}.g_idx": np.sort(arrays[f"{LAYER}.g_idx"])}
    layers = {"experts.0.w1": arrays, "experts.1.w1": ordered, "experts.1.w2": ordered}
    named = {k.replace(LAYER, name): x for name, held in layers.items() for k, x in held.items()}
    loaded = ag.load(write(tmp_path, named, config))
    assert [x.format.permuted for x in loaded.values()] == [True, True, False]
    assert np.array_equal(*(loaded[f"experts.1.{x}.weight"].dequantize() for x in ("w1", "w2")))


@pytest.mark.parametrize(
    ("layout", "bits", "strategy", "symmetric", "shape"),
    [
        ("pack", 4, "group", False, (13, 96)),
        ("pack", 4, "channel", False, (37, 77)),
        ("pack", 3, "group", False, (45, 64)),
        ("pack", 7, "channel", True, (5, 45)),
        ("pack", 8, "tensor", False, (5, 45)),
        ("pack", 4, "channel", False, (3, 13, 77)),
        ("int", 8, "channel", True, (13, 77)),
        ("int", 8, "tensor", True, (13, 77)),
        ("int", 8, "channel", False, (13, 77)),
        ("naive", 4, "group", True, (13, 64)),
    ],
)
def test_compressed_tensors_own_compressor(layout, bits, strategy, symmetric, shape, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    import torch
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    group, half = 32 if strategy == "group" else None, 1 << bits - 1
    grid = (1,) if strategy == "tensor" else (*shape[:-1], shape[-1] // (group or shape[-1]))
    scales = RANDOM.integers(1, 99, grid).astype(np.float32) / 256
    zeros = RANDOM.integers(-half, half, grid, np.int8) * (not symmetric)
    steps = RANDOM.integers(-half, half, shape) - zeros.repeat(group or 1, -1)
    values = (steps * scales.repeat(group or 1, -1)).astype(np.float32)
    arguments = {"num_bits": bits, "strategy": strategy, "symmetric": symmetric, "type": "int"}
    arguments["group_size"] = group
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    state = {"weight": values, "weight_scale": scales, "weight_zero_point": zeros}
    compressor = BaseCompressor.get_value_from_registry(f"{layout}-quantized")
    state = compressor.compress({k: torch.from_numpy(x) for k, x in state.items()}, scheme)
    arrays = {f"a.{k}": x.numpy() for k, x in state.items()} | {"a.input_scale": np.ones(1)}
    config = {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments}},
    }
    np.testing.assert_array_equal(only_layer(write(tmp_path, arrays, config)).dequantize(), values)


@pytest.mark.parametrize("is_packed", [True, False])
def test_older_compressed_tensors(integers, tmp_path, is_packed):
    """They have act-order, and zero points that are not packed even if they are all zero."""
    arrays, config, _ = parts_of(integers / "compressed-tensors-w4")
    signed = ag.unpack(arrays[f"{LAYER}.weight_packed"].view(np.uint8), 4, 384).view(np.int8) - 8
    if not is_packed:
        config = changed(config, "config_groups/group_0/format", "int-quantized")
        arrays[f"{LAYER}.weight"] = signed
        del arrays[f"{LAYER}.weight_packed"]
    config, order = changed(config, f"{WEIGHTS}/actorder", "group"), np.arange(384) // 128
    scales, shuffled = arrays[f"{LAYER}.weight_scale"].astype(np.float32), RANDOM.permutation(order)
    arrays[f"{LAYER}.weight_zero_point"] = np.zeros((37, 3), np.int8)
    for stored, groups in ((shuffled, shuffled), (np.full(384, -1), order)):
        arrays[f"{LAYER}.weight_g_idx"] = stored.astype(np.int32)
        values = only_layer(write(tmp_path, arrays, config)).dequantize()
        np.testing.assert_array_equal(values, signed * scales[:, groups])
    arrays[f"{LAYER}.weight_zero_point"][5, 1] = 1
    with pytest.raises(ValueError, match="the config says symmetric"):
        only_layer(write(tmp_path, arrays, config))


@pytest.mark.parametrize(
    ("sample", "path", "value", "message"),
    [
        ("gptq-sym", "checkpoint_format", "marlin", "'marlin' is none of"),
        ("gptq-sym", "format", "bitblas", "'bitblas' is none of"),
        ("gptq-sym", "is_marlin_format", True, "is_marlin_format is not"),
        ("gptq-sym", "rotation", "hadamard", "rotation is not"),
        ("gptq-sym", "pack_dtype", "int16", "'int16' is none of"),
        ("gptq-sym", "checkpoint_format", "gptq_v2", "v1 and v2 the wrong way round"),
        ("gptq-sym", "bits", 8, r"qweight is int32 \(48, 32\), but"),
        ("gptq-sym", "group_size", 64, "qzeros is .* groups of 64"),
        ("gptq-sym", "group_size", 160, "does not put 160 inputs in a group"),
        ("gptq-sym", "dynamic", {"(a+)+$": {}}, "too long to match"),
        ("gptq-sym", "quant_method", "awq", "'gptq' is none of gemm"),
        ("awq", "version", "GEMV", "'gemv' is none of"),
        ("awq", "backend", "llm-awq", "'llm-awq' has a layout of its own"),
        ("autoround-awq", "packing_format", "auto_round:mlx", "'auto_round:mlx' is none of"),
        ("autoround-awq", "packing_format", "auto_round", "qweight is"),
        ("autoround-awq", "data_type", "mx_fp", "'mx_fp' is not"),
        ("compressed-tensors-w4", f"{WEIGHTS}/num_bits", 1, "num_bits 1 is none of"),
        ("compressed-tensors-w4", f"{WEIGHTS}/num_bits", 8, "weight_packed is"),
        ("compressed-tensors-w4", f"{WEIGHTS}/type", "float", "needs integers"),
        ("compressed-tensors-w4", f"{WEIGHTS}/symmetric", False, "weight_zero_point' is missing"),
        ("compressed-tensors-w4", f"{WEIGHTS}/actorder", "group", "weight_g_idx is missing"),
        ("compressed-tensors-w4-asym", f"{WEIGHTS}/symmetric", True, "the config says symmetric"),
    ],
)
def test_config_that_does_not_fit(integers, tmp_path, sample, path, value, message):
    arrays, config, _ = parts_of(integers / sample)
    with pytest.raises(ValueError, match=message):
        only_layer(write(tmp_path, arrays, changed(config, path, value)))


BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": BITSANDBYTES}, r"'bitsandbytes' \(NF4\) is none of"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is none of"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "'mlx' is none of"),
        ({}, "it is quantized, but no config"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, config, message):
    write(tmp_path, {"a.weight": np.ones((4, 8), np.uint32), "a.scales": np.ones((4, 1))})
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        ag.load(tmp_path)


@pytest.mark.parametrize("name", ["awq", "gptq-v1-actorder", "compressed-tensors-w4-asym"])
def test_missing_and_extra_parts(integers, tmp_path, name):
    arrays, config, _ = parts_of(integers / name)
    with pytest.raises(ValueError, match=r"no config\.json"):
        ag.load(write(tmp_path, arrays))
    for lost in arrays:
        with pytest.raises(ValueError, match="missing"):
            ag.load(write(tmp_path, {k: x for k, x in arrays.items() if k != lost}, config))
    extra = "mlp.act.scales" if name == "awq" else f"{LAYER}.smooth"
    with pytest.raises(ValueError, match=extra):
        ag.load(write(tmp_path, arrays | {extra: np.ones(3)}, config))


def converted(model, format, folder):
    model.save_pretrained(folder / "plain")
    conversion = Conversion(folder / "plain", folder / "out", ag.FORMATS[format], None, ())
    conversion.run(lambda count: None)
    return folder / "out"


def tiny_llama(dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 100}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("format", ["int4", "int4_zp", "int8_row"])
def test_transformers_reads_the_values_that_we_write(format, dtype, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    import torch

    model = tiny_llama(dtype)
    model.model.layers[0].mlp.up_proj.weight.data[:9] *= 2**-11  # Their scales are subnormal.
    out = converted(model, format, tmp_path)
    theirs = type(model).from_pretrained(out)
    theirs(torch.tensor([[1]]))  # This decompresses them.
    ours = {name: x for name, x in ag.load(out).items() if isinstance(x, ag.QuantizedTensor)}
    assert len(ours) == (7 if format == "int8_row" else 6)
    for name, tensor in ours.items():
        values, original = torch.from_numpy(tensor.dequantize()), model.get_parameter(name)
        assert tensor.format == ag.FORMATS[format]
        assert torch.equal(theirs.get_parameter(name), values.to(model.dtype))
        assert (values - original).norm() < (0.01 if "8" in format else 0.15) * original.norm()


def test_a_nan_is_not_written(tmp_path):
    model = tiny_llama("bfloat16")
    model.model.layers[0].mlp.up_proj.weight.data[3, 4] = np.nan
    with pytest.raises(ValueError, match=r"up_proj\.weight holds a NaN"):
        converted(model, "int4", tmp_path)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("int4", "float32"), ("int4", "float16"), ("int4_zp", "bfloat16"), ("int8_row", "bfloat16")],
)
def test_transformers_reads_our_experts_or_we_keep_our_layout(format, dtype, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    from anygemm.cli.models import quantize

    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 128, "num_local_experts": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=1)
    dtype = getattr(torch, dtype)
    transformers.MixtralForCausalLM(config).to(dtype).save_pretrained(tmp_path / "plain")
    quantize(str(tmp_path / "plain"), out := tmp_path / "out", format)
    ours = ag.load(out)
    assert ("anygemm_format_version" in ours.metadata) == (format == "int4_zp")
    if format != "int4_zp":
        experts = transformers.MixtralForCausalLM.from_pretrained(out).model.layers[0].mlp.experts
        values = ours["model.layers.0.block_sparse_moe.experts.1.w2.weight"].dequantize()
        assert experts.down_proj.dtype == dtype
        assert torch.equal(experts.down_proj[1], torch.from_numpy(values).to(dtype))
