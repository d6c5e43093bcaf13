"""Every producer's files load to its own values; ours round-trip."""

import copy
import json
import os
import pickle
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest
from conftest import DATA

import anygemm as ag
from anygemm import reference
from anygemm.checkpoints import safetensors
from anygemm.checkpoints.stored import File
from anygemm.conformance import data as conformance
from anygemm.conformance.cases import CUSTOM_FORMATS, INTEGER_FORMATS

SAMPLES = sorted(
    {
        name.partition("/")[0]
        for name in zipfile.ZipFile(DATA / "checkpoints.zip").namelist()
        if "/" in name
    }
)
LAYER = "model.layers.0.mlp.down_proj"
RANDOM = np.random.default_rng(0)


def on_host(x):
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def raw(path):
    return {x.name: x.read() for x in safetensors.read_header(File(path))[0]}


def write(folder, arrays, config=None, name="model.safetensors"):
    safetensors.write(folder / name, arrays.items(), {})
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_there_are_28_samples():
    assert len(SAMPLES) == 28


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_loads_and_multiplies(samples, name, device):
    ((key, weights),) = ag.load(samples / name, device).items()
    assert key.endswith(".weight") and weights.device == device
    expected = np.load(max((samples / name).glob("expected*.npy")))
    values = on_host(weights.dequantize("float64"))
    np.testing.assert_allclose(values.astype(np.float32), expected, rtol=2.4e-7 * ("nvfp4" in name))
    x = RANDOM.standard_normal((5, 256), np.float32)
    assert not reference.product(x, values.mT).misses(on_host(ag.gemm(x, weights.mT))).any()
    alone = ag.load(next((samples / name).glob("model.*")))[key]
    np.testing.assert_array_equal(alone.dequantize("float64"), values)


@pytest.mark.parametrize(
    "producer", ["deepseek-fp8-block", "modelopt-fp8-block", "compressed-tensors-fp8-block"]
)
def test_block_size_comes_from_the_config(samples, producer, tmp_path):
    codes = RANDOM.standard_normal((192, 200)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.float32([[1, 2], [3, 5]])
    name = "weight_scale_inv" if "deepseek" in producer else "weight_scale"
    held = scales.reshape(2, 1, 2, 1) if "modelopt" in producer else scales
    write(tmp_path, {"a.weight": codes, f"a.{name}": held}, config_of(samples / producer))
    expected = codes.astype(np.float32) * np.kron(scales, np.ones((128, 128)))[:192, :200]
    np.testing.assert_array_equal(ag.load(tmp_path)["a.weight"].dequantize(), expected)


@pytest.mark.parametrize("shape", [(200, 160), (3, 128, 96)])
@pytest.mark.parametrize("kind", ["mx", "nv"])
def test_torchao_swizzled_in_other_shapes(kind, shape, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchao")
    from safetensors.torch import save_file
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    x = torch.from_numpy(
        RANDOM.standard_normal(shape) * 2.0 ** RANDOM.integers(-3, 3, shape)
    ).bfloat16()
    if kind == "mx":
        theirs, plain = (
            MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, is_swizzled_scales=s)
            for s in (True, False)
        )
    else:
        theirs, plain = (NVFP4Tensor.to_nvfp4(x, is_swizzled_scales=s) for s in (True, False))
    tensors, metadata = flatten_tensor_state_dict({"a.weight": theirs, "a.bias": x[0, :4].clone()})
    save_file(tensors, tmp_path / "m.safetensors", metadata)
    loaded = ag.load(tmp_path / "m.safetensors")
    assert list(loaded) == ["a.bias", "a.weight"]
    np.testing.assert_array_equal(loaded["a.weight"].dequantize(), plain.dequantize(torch.float32))


def test_gguf_from_its_own_writer(tmp_path):
    gguf = pytest.importorskip("gguf")
    x, kinds = RANDOM.standard_normal((3, 5, 96), np.float32), gguf.GGMLQuantizationType
    x[0, 0, :32] = 2.0**-126
    with np.errstate(all="ignore"):
        blocks = {kind: gguf.quantize(x, kind) for kind in (kinds.MXFP4, kinds.Q8_0, kinds.BF16)}
    blocks[kinds.IQ4_NL] = np.zeros((5, 54), np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(["a", "\N{SNOWMAN}"])
    writer.add_custom_alignment(64)
    for kind, data in blocks.items():
        writer.add_tensor(f"{kind.name}.weight", data, raw_dtype=kind)
    writer.add_tensor("norm.weight", x[1, 1])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    loaded = ag.load(tmp_path)
    for kind in (kinds.MXFP4, kinds.Q8_0):
        np.testing.assert_array_equal(
            loaded[f"{kind.name}.weight"].dequantize(), gguf.dequantize(blocks[kind], kind)
        )
    np.testing.assert_array_equal(loaded["BF16.weight"], x.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(loaded["norm.weight"], x[1, 1])
    with pytest.raises(ValueError, match=r"m\.gguf: IQ4_NL\.weight: ggml type IQ4_NL is not"):
        loaded["IQ4_NL.weight"]


@pytest.mark.parametrize("producer", ["compressed-tensors", "quark", "modelopt"])
def test_each_layer_has_its_own_scheme(samples, producer, tmp_path):
    other = {"quark": "quark-mxfp6-e3m2"}.get(producer, f"{producer}-mxfp8")
    folders = {"a": samples / f"{producer}-mxfp4", "b": samples / other}
    config, second = map(config_of, folders.values())
    if producer == "quark":
        config["layer_quant_config"] = {"*b": second["global_quant_config"]}
    elif producer == "modelopt":
        config |= {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "MXFP4"}, "b": second},
        }
    else:
        config["config_groups"]["more"] = second["config_groups"]["group_0"] | {
            "targets": ["re:.*b$"]
        }
    arrays = {
        k.replace(LAYER, name): x
        for name, f in folders.items()
        for k, x in raw(f / "model.safetensors").items()
    }
    loaded = ag.load(write(tmp_path, arrays, config))
    for name, folder in folders.items():
        np.testing.assert_array_equal(
            loaded[f"{name}.weight"].dequantize(), np.load(folder / "expected.npy")
        )


def test_openais_own_names(samples, tmp_path):
    arrays = raw(samples / "gptoss-mxfp4/model.safetensors")
    write(
        tmp_path, {f"block.0.mlp.mlp2_weight.{k.rpartition('_')[2]}": x for k, x in arrays.items()}
    )
    values = ag.load(tmp_path)["block.0.mlp.mlp2.weight"].dequantize()
    np.testing.assert_array_equal(values, np.load(samples / "gptoss-mxfp4/expected.npy"))


def test_modelopts_second_config(samples, tmp_path):
    folder = shutil.copytree(samples / "modelopt-nvfp4", tmp_path / "m")
    (folder / "config.json").write_text("{}")
    assert ag.load(folder)[f"{LAYER}.weight"].format == ag.FORMATS["nvfp4"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_an_editor_saves_it(samples, tmp_path, encoding):
    folder = shutil.copytree(samples / "quark-mxfp6-e3m2", tmp_path / "m \N{SNOWMAN} [1]")
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=4, sort_keys=True)
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (folder / "._model.safetensors").write_bytes(b"\0")
    values = ag.load(folder)[f"{LAYER}.weight"].dequantize()
    np.testing.assert_array_equal(values, np.load(folder / "expected.npy"))


@pytest.fixture
def sharded(samples, tmp_path):
    """Each part of the layer is in a shard of its own."""
    source, folder = samples / "modelopt-nvfp4", tmp_path / "sharded"
    folder.mkdir()
    homes = {}
    for i, (name, array) in enumerate(raw(source / "model.safetensors").items(), 1):
        homes[name] = f"model-0000{i}-of-00004.safetensors"
        write(folder, {name: array}, config_of(source), homes[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_shards(samples, sharded):
    expected = np.load(samples / "modelopt-nvfp4/expected.npy")
    np.testing.assert_allclose(ag.load(sharded)[f"{LAYER}.weight"].dequantize(), expected, 2.4e-7)
    (sharded / "model-00002-of-00004.safetensors").unlink()
    with pytest.raises(ValueError, match=r"00002-of-00004.* is missing"):
        ag.load(sharded)
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match="some are missing"):
        ag.load(sharded)


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "ABSOLUTE", "sub/../../outside.safetensors", ".."]
)
def test_shard_cannot_lead_out(sharded, name):
    outside = (
        write(sharded.parent, {"x": np.ones(1)}, name="outside.safetensors") / "outside.safetensors"
    )
    index = {"weight_map": {"x": name.replace("ABSOLUTE", str(outside))}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=r"index\.json: .* outside this folder"):
        ag.load(sharded)


def changed(config, path, value):
    *outer, last = path.split("/")
    home = config = copy.deepcopy(config)
    for key in outer:
        home = home[key]
    home[last] = value
    return config


WEIGHTS = "config_groups/group_0/weights"


@pytest.mark.parametrize(
    ("sample", "path", "value", "message"),
    [
        ("quark-mxfp4", "quant_method", "hqq", "'hqq' is none of"),
        ("quark-mxfp4", "global_quant_config/weight/dtype", "mx", "'mx' is none of"),
        ("quark-mxfp4", "global_quant_config/weight/dtype", "fp6_e2m3", "mxfp6 of .64, 170. needs"),
        ("quark-mxfp4", "global_quant_config/weight/group_size", 64, "needs .64, 4."),
        ("quark-mxfp4", "global_quant_config/weight/ch_axis", 0, "along axis 0"),
        ("quark-mxfp4", "export/weight_format", "fake_quantized", "real_quantized"),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ", "'NVFP4_AWQ' is none of"),
        ("modelopt-nvfp4", "quant_algo", "MXFP4", "needs uint8, float8_e8m0fnu"),
        ("deepseek-fp8-block", "weight_block_size", [32, 128], "needs .2, 2."),
        ("deepseek-fp8-block", "weight_block_size", None, "needs .1, 1."),
        ("compressed-tensors-mxfp4", "transform_config", {"R1": {}}, "transform_config is not"),
        (
            "compressed-tensors-mxfp4",
            "config_groups/group_0/format",
            "marlin-24",
            "'marlin-24' is none of",
        ),
        ("compressed-tensors-mxfp4", f"{WEIGHTS}/symmetric", False, "needs symmetric"),
        ("compressed-tensors-mxfp8", f"{WEIGHTS}/type", "int", "needs symmetric 8-bit floats"),
        ("compressed-tensors-mxfp8", "config_groups", 7, "wrong form"),
    ],
)
def test_config_that_does_not_fit(samples, tmp_path, sample, path, value, message):
    write(
        tmp_path,
        raw(samples / sample / "model.safetensors"),
        changed(config_of(samples / sample), path, value),
    )
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        ag.load(tmp_path)


@pytest.mark.parametrize("name", [x for x in SAMPLES if not x.startswith(("gguf", "torchao"))])
def test_missing_config(samples, tmp_path, name):
    shutil.copy(samples / name / "model.safetensors", tmp_path)
    with pytest.raises(ValueError, match=r"model\.safetensors.*no config\.json"):
        ag.load(tmp_path)


@pytest.mark.parametrize("name", [x for x in SAMPLES if not x.startswith("gguf")])
def test_missing_part(samples, tmp_path, name):
    folder = shutil.copytree(samples / name, tmp_path / "m")
    stored, metadata = safetensors.read_header(File(samples / name / "model.safetensors"))
    for lost in (x for x in stored if ".input_" not in x.name):
        kept = ((x.name, x.read()) for x in stored if x is not lost)
        safetensors.write(folder / "model.safetensors", kept, metadata)
        with pytest.raises(ValueError, match="missing"):
            ag.load(folder)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_quant_scale", 1, "unknown"),
        ("weight_zero_point", 1, "unknown"),
        ("weight_scale", -1, "negative scale"),
    ],
)
def test_part_that_would_be_misread(samples, tmp_path, part, value, message):
    arrays = raw(samples / "modelopt-nvfp4/model.safetensors")
    arrays[f"{LAYER}.{part}"] = np.full((64, 16), value, ml_dtypes.float8_e4m3fn)
    with pytest.raises(ValueError, match=message):
        dict(ag.load(write(tmp_path, arrays, config_of(samples / "modelopt-nvfp4"))))


@pytest.mark.parametrize("name", ["gguf-nvfp4/model.gguf", "torchao-mxfp4/model.safetensors"])
@pytest.mark.parametrize("size", [0, 3, 20, 100, 5000, -40])
def test_truncated(samples, tmp_path, name, size):
    (path := tmp_path / "cut").write_bytes((samples / name).read_bytes()[:size])
    with pytest.raises(ValueError, match="cut: the file is truncated"):
        ag.load(path)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(ValueError, match="pickle"):
            ag.load(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "start",
    [(1 << 40).to_bytes(8, "little") + b"{", b"GGUF\3\0\0\0" + (1 << 40).to_bytes(16, "little")],
)
def test_limits(tmp_path, start):
    (path := tmp_path / "huge").write_bytes(start)
    with pytest.raises(ValueError, match="over the limit"):
        ag.load(path)


@pytest.mark.parametrize(
    "format", [*ag.FORMATS.values(), *CUSTOM_FORMATS, *INTEGER_FORMATS], ids=str
)
def test_round_trip(format, tmp_path, device):
    x = RANDOM.standard_normal((2, 37, 131), np.float32)
    x[0, 3, 5] = np.nan
    if format in INTEGER_FORMATS:
        held = conformance.block_values(x.shape, format, False, RANDOM)
        whole = conformance.quantized(held, format, device)[0]
        line = whole[1][0] if format.block_rows == 1 else whole[1]
    else:
        whole, line = ag.quantize(x, format).to(device), ag.quantize(x[1, 0], format)
    tensors = {"a": whole, "b": whole[1].T, "c": line, "d": whole[:0]}
    ag.save(tmp_path / "w.safetensors", tensors)
    loaded = ag.load(tmp_path / "w.safetensors")
    assert list(loaded) == list(tensors)
    for saved, back in zip(tensors.values(), loaded.values(), strict=True):
        assert (back.format, back.shape, back.axis) == (format, saved.shape, saved.axis)
        assert back.codes().tobytes() == saved.codes().tobytes()
        for name, plane in saved.planes().items():
            assert back.planes()[name].tobytes() == plane.tobytes()


def test_plain_arrays_and_other_readers(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors import safe_open

    x = RANDOM.standard_normal((3, 33), np.float32)
    arrays = {
        "odd": np.uint8([1, 2, 3]),
        "x.weight_scale": x.T[::-1],
        "one": np.float64(2),
        "none": x[:0],
        "\N{SNOWMAN}": x > 0,
    }
    ag.save(
        path := tmp_path / "w",
        arrays | {"t": torch.ones(2, dtype=torch.bfloat16), "q": ag.quantize(x, "mxfp6")},
    )
    for name, array in arrays.items():
        np.testing.assert_array_equal(ag.load(path)[name], array, strict=True)
    with safe_open(path, "pt") as file:
        assert file.metadata()["anygemm_format_version"] == "1" and file.get_tensor(
            "t"
        ).tolist() == [1, 1]
        assert (
            file.get_tensor("q.anygemm.packed").numpy()
            == ag.pack(ag.quantize(x, "mxfp6").codes(), 6)
        ).all()


def test_version_1_stays_readable():
    loaded, x = (
        ag.load(DATA / "version1.safetensors"),
        np.arange(-6, 6, dtype=np.float32).reshape(2, 6) // 2,
    )
    assert [x.format.name for x in loaded.values()] == ["fp8_block", "mxfp6", "nvfp4"]
    for tensor in loaded.values():
        np.testing.assert_allclose(tensor.dequantize(), x, rtol=0.1)


def test_later_version_is_refused(tmp_path):
    safetensors.write(tmp_path / "w", [], {"anygemm_format_version": "2"})
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        ag.load(tmp_path / "w")


def test_save_is_all_or_nothing(tmp_path, monkeypatch):
    ag.save(path := tmp_path / "w", {"x": np.ones(3)})
    path.chmod(0o600)
    before, opened = path.read_bytes(), ag.load(path)
    with pytest.raises(TypeError, match="y is object"):
        ag.save(path, {"x": np.zeros(3), "y": np.array([None])})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "fsync", lambda descriptor: 1 / 0)
        ag.save(path, {"x": np.zeros(3)})
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    ag.save(path, {"first": np.zeros(9), **opened})
    assert opened["x"].tolist() == ag.load(path)["x"].tolist() == [1, 1, 1]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("part", ["smooth_scale", "bias_scale", "lora_a", "rotation.weight"])
def test_a_layer_has_no_unknown_part(samples, tmp_path, part):
    arrays = raw(samples / "quark-mxfp4/model.safetensors") | {f"{LAYER}.{part}": np.ones(3)}
    with pytest.raises(ValueError, match=f"{part}: it does not fit"):
        ag.load(write(tmp_path, arrays, config_of(samples / "quark-mxfp4")))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, np.int8])
@pytest.mark.parametrize("name", ["a.scale", "a.scale_weight", "a.qscale_weight", "a.weight_s"])
def test_codes_with_scales_but_no_config(tmp_path, name, dtype):
    plain = {"a.weight": np.ones((4, 4), dtype), "a.bias": np.ones(4), "a_norm.weight": np.ones(4)}
    assert len(ag.load(write(tmp_path, plain))) == 3
    with pytest.raises(ValueError, match=r"no config\.json"):
        ag.load(write(tmp_path, plain | {name: np.ones(1)}))


@pytest.mark.parametrize(
    "change",
    [{"quantization_status": "frozen"}, {"sparsity_config": {"format": "dense"}}],
)
def test_published_configs(samples, tmp_path, change):
    sample = samples / "compressed-tensors-mxfp4"
    loaded = ag.load(write(tmp_path, raw(sample / "model.safetensors"), config_of(sample) | change))
    assert np.array_equal(loaded[f"{LAYER}.weight"].dequantize(), np.load(sample / "expected.npy"))


def test_deepseek_v4s_experts(tmp_path):
    scales = np.full((2, 2), 128, np.uint8).view(ml_dtypes.float8_e8m0fnu)
    write(tmp_path, {"w1.weight": np.full((2, 32), 0x32, np.int8), "w1.scale": scales})
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"expert_dtype": "fp4", "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert ag.load(tmp_path)["w1.weight"].dequantize().tolist() == [[2, 3] * 32] * 2


def test_split_gguf(tmp_path):
    gguf = pytest.importorskip("gguf")
    blocks = np.full((4, 36), 0x77, np.uint8)
    blocks[:, :4] = 0x38
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    writer.add_tensor("up.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    writer.add_tensor("up.scale", np.float32([0.25]))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.iterdir())
    assert all((ag.load(x)["up.weight"].dequantize() == 1.5).all() for x in (first, tmp_path))
    second.rename(tmp_path / "other.gguf")
    for path in (first, tmp_path, shutil.copy(first, tmp_path / "renamed.gguf")):
        with pytest.raises(ValueError, match="missing"):
            ag.load(path)


def test_a_file_that_changes_while_open(tmp_path):
    for name, value in (("old", 1), ("new", 2)):
        ag.save(tmp_path / name, {"x": np.full(3, value)})
    os.utime(tmp_path / "old", (0, 0))
    opened = ag.load(tmp_path / "old")
    shutil.copyfile(tmp_path / "new", tmp_path / "old")
    with pytest.raises(ValueError, match="changed after it was opened"):
        opened["x"]
