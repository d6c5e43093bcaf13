"""What the plug-in cannot serve stops the engine as it starts, with the cause."""

import json
import subprocess
import sys

import pytest
import tiny_models
import torch
from engines import engine
from safetensors.torch import load_file, save_file

NVFP4 = [("compressed-tensors", "nvfp4")]


def refuses(folder, message, options=None, **changes):
    with pytest.raises(ValueError, match=message), engine(folder, options, **changes):
        pass


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {}, "is not quantized, so name a format"),
        ({"format": "mxfp5"}, {}, "unknown format"),
        ({"fromat": "mxfp4"}, {}, "options are format"),
        ({"format": "mxfp4", "skip": "nothing"}, {}, "matches no layer"),
        ({"format": "mxfp4"}, {"load_format": "dummy"}, "--load-format dummy"),
        ({"format": "mxfp4"}, {"enable_lora": True}, "experts do not work with LoRA"),
    ],
)
def test_options(options, changes, message, tmp_path):
    tiny_models.save(tmp_path, "gpt_oss", [("plain", None)])
    refuses(tmp_path, message, options, **changes)


def test_an_unknown_scheme(tmp_path):
    tiny_models.save(tmp_path, "qwen3_moe", NVFP4)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "hqq"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    refuses(tmp_path, "quant_method 'hqq' is none of")


@pytest.mark.parametrize("missing", ["k_proj", "o_proj", "experts.2.up_proj"])
def test_a_missing_weight(missing, tmp_path):
    tiny_models.save(tmp_path, "qwen3_moe", NVFP4)
    edit_weights(tmp_path, lambda held: {k: x for k, x in held.items() if missing not in k})
    refuses(tmp_path, "the checkpoint lacks")


def test_another_version(tmp_path, monkeypatch):
    tiny_models.save(tmp_path, "qwen3_moe", NVFP4)
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    refuses(tmp_path, "but this is 0.99.0")


def test_the_kv_caches_scales(tmp_path, monkeypatch):
    tiny_models.save(tmp_path, "qwen3_moe", NVFP4)
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    edit_weights(tmp_path, lambda held: held | scale)
    with engine(tmp_path):
        pass
    # Most CPUs have no quantized cache to ask for.
    monkeypatch.setattr("anygemm.vllm.loading.is_quantized_kv_cache", lambda dtype: True)
    refuses(tmp_path, "KV cache's scales")


def test_it_does_nothing_unless_it_is_asked():
    program = """
import sys, vllm.plugins
from vllm.model_executor.layers.quantization import get_quantization_config
vllm.plugins.load_general_plugins()
claim = get_quantization_config("anygemm").override_quantization_method
assert [claim({"quant_method": "gptq"}, asked) for asked in (None, "gptq")] == [None, None]
assert not {"anygemm", "llvmlite"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
