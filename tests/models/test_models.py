"""Whole models: converting them, loading them here, and loading ours elsewhere."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from test_cli import run

import anygemm as ag
from anygemm.checkpoints import converting, safetensors, selection

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
agt = pytest.importorskip("anygemm.torch")

SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
LLAMA = SMALL | {"intermediate_size": 256, "num_key_value_heads": 1, "head_dim": 64}
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": LLAMA | {"tie_word_embeddings": True, "attention_bias": True},
    "gpt_oss": LLAMA | EXPERTS | {"intermediate_size": 96},
    "mixtral": LLAMA | EXPERTS | {"intermediate_size": 96},
    "falcon": SMALL,
    "gpt2": SMALL | {"bos_token_id": 0, "eos_token_id": 0},
}
TOKENS = torch.arange(14).reshape(2, 7) * 3
Auto = transformers.AutoModelForCausalLM


def random_model(kind):
    torch.manual_seed(0)
    model = Auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind])).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_("norm" in name or "ln_" in name, 0.08)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def with_values_of(model, plain):
    """The plain model, given the quantized one's values."""
    for name, module in model.named_modules():
        if isinstance(module, agt.Experts):
            old = plain.get_submodule(name)
            *ups, down = (
                x.weight.dequantize().cpu() for x in module.children() if isinstance(x, agt.Linear)
            )
            for parameter, values in ((old.gate_up_proj, torch.cat(ups, 1)), (old.down_proj, down)):
                parameter.data = values.mT.contiguous() if old.is_transposed else values
        elif isinstance(module, agt.Linear) and module.weight.ndim == 2:
            old, values = plain.get_submodule(name), module.weight.dequantize().cpu()
            old.weight.data = values if isinstance(old, torch.nn.Linear) else values.T
    return plain


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model("llama").save_pretrained(folder, max_shard_size="500KB")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    return folder


@pytest.mark.parametrize("kind", CONFIGS)
def test_three_ways_to_one_model(kind, tmp_path, device):
    random_model(kind).save_pretrained(tmp_path / "plain")
    run("quantize", tmp_path / "plain", tmp_path / "small", "--format", "mxfp4")
    models = (
        agt.quantize_(random_model(kind), "mxfp4").to(device),
        agt.from_pretrained(tmp_path / "plain", "mxfp4", device=device),
        agt.from_pretrained(tmp_path / "small", device=device),
    )
    expected = logits(with_values_of(models[0], random_model(kind)))
    assert (expected - logits(random_model(kind))).abs().max() > 0.05
    for model in models:
        close(logits(model), expected)
        assert sum(x.numel() for x in model.parameters()) < 150_000
    assert "Pooled SQNR" in run("inspect", tmp_path / "small", "--original", tmp_path / "plain")


@pytest.mark.parametrize(
    "format", ["mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8", "fp8_row", "fp8_group", "fp8_block"]
)
def test_others_load_what_we_write(llama, format, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors", "0.21")
    monkeypatch.setattr(converting, "SHARD_BYTES", 400_000)
    run("quantize", llama, out := tmp_path / "out", "--format", format, "--skip", "*.1.mlp.up_proj")
    assert (out / "tokenizer.json").exists() and len(list(out.glob("*.safetensors"))) > 1
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"
    # compressed-tensors gives FP4 and FP6 as bfloat16, which does not hold NVFP4's values.
    dtype = torch.bfloat16 if format.startswith(("mx", "nv")) else torch.float32
    theirs, ours, original = Auto.from_pretrained(out, dtype=dtype), ag.load(out), ag.load(llama)
    logits(theirs)  # this decompresses them
    quantized = {name: x for name, x in ours.items() if isinstance(x, ag.QuantizedTensor)}
    assert len(quantized) == 13
    for name, tensor in quantized.items():
        if format != "nvfp4" or name.endswith(("o_proj.weight", "down_proj.weight")):
            assert np.array_equal(tensor.codes(), ag.quantize(original[name], format).codes())
        values = theirs.get_submodule(name.removesuffix(".weight")).weight.detach().float().numpy()
        np.testing.assert_allclose(
            values, tensor.dequantize(), rtol=2**-7 if format == "nvfp4" else 0
        )
    assert np.array_equal(
        theirs.lm_head.weight.detach().float(),
        torch.tensor(original["model.embed_tokens.weight"]).to(dtype).float(),
    )


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "fp8", "fp8_row"])
def test_transformers_loads_our_experts(format, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    random_model("mixtral").save_pretrained(tmp_path / "plain")
    report = run("quantize", tmp_path / "plain", out := tmp_path / "out", "--format", format)
    assert "from_pretrained" not in report
    models = (
        Auto.from_pretrained(out, dtype=torch.bfloat16),
        with_values_of(agt.from_pretrained(out), random_model("mixtral")).bfloat16(),
    )
    theirs, ours = (x.model.layers[1].mlp.experts for x in models)
    assert torch.equal(theirs.gate_up_proj, ours.gate_up_proj)
    assert torch.equal(theirs.down_proj, ours.down_proj)


WITHOUT_OUR_IMPORT = """
import sys, pytest, transformers
for folder in "012":
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/{folder}")
"""


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_transformers_refuses_our_own_layout(kind, tmp_path):
    random_model(kind).save_pretrained(plain := tmp_path / "plain")
    assert "from_pretrained" in run("quantize", plain, tmp_path / "0", "--format", "mxint8")
    agt.from_pretrained(plain, "mxfp4").save_pretrained(tmp_path / "1")
    agt.quantize_(random_model(kind), "mxfp4").save_pretrained(tmp_path / "2")
    subprocess.run([sys.executable, "-c", WITHOUT_OUR_IMPORT, tmp_path], check=True)


def test_a_config_may_name_us_as_its_method(llama, tmp_path):
    run("quantize", llama, out := tmp_path / "out", "--format", "mxint8")
    expected = logits(agt.from_pretrained(out))
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "anygemm", "format": "mxint8"}
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits(agt.from_pretrained(out)), expected)


def test_gpt_oss_as_published(tmp_path, device):
    plain, random, arrays = random_model("gpt_oss"), np.random.default_rng(0), {}
    for name, parameter in plain.state_dict().items():
        if parameter.ndim == 3:
            experts, k, n = parameter.shape
            arrays[f"{name}_blocks"] = random.integers(0, 256, (experts, n, k // 32, 16), np.uint8)
            arrays[f"{name}_scales"] = random.integers(119, 123, (experts, n, k // 32), np.uint8)
        else:
            arrays[name] = parameter.numpy()
    safetensors.write(tmp_path / "model.safetensors", arrays.items(), {"format": "pt"})
    config = plain.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expanding = transformers.Mxfp4Config(dequantize=True)
    theirs = Auto.from_pretrained(
        tmp_path, quantization_config=expanding, dtype=torch.float32
    ).float()
    ours = agt.from_pretrained(tmp_path, dtype=torch.float32, device=device)
    assert isinstance(ours.model.layers[0].mlp.experts, agt.Experts)
    close(logits(ours), logits(theirs))


def test_gradients_through_experts():
    model = agt.quantize_(random_model("gpt_oss"), "mxfp6")
    plain = with_values_of(model, random_model("gpt_oss"))
    for each in (model, plain):
        each(TOKENS, labels=TOKENS).loss.backward()
    close(model.model.embed_tokens.weight.grad, plain.model.embed_tokens.weight.grad)
    ours, theirs = (x.model.layers[0].mlp.experts for x in (model, plain))
    close(ours.down_proj.bias.grad, theirs.down_proj_bias.grad)
    inputs = torch.randn(5, 128), torch.randint(12, (5, 2)), torch.rand(5, 2)
    close(torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), theirs(*inputs))


def test_lora_trains(llama):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
    model = peft.get_peft_model(agt.from_pretrained(llama, "mxfp4"), config)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(12):
        loss = model(TOKENS, labels=TOKENS).loss
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
def test_save_pretrained_comes_back(kind, tmp_path):
    random_model(kind).save_pretrained(tmp_path / "plain")
    loaded = agt.from_pretrained(tmp_path / "plain", "nvfp4", dtype="auto")
    for i, model in enumerate((loaded, agt.quantize_(random_model(kind), "nvfp4"))):
        model.save_pretrained(tmp_path / str(i))
        assert torch.equal(logits(agt.from_pretrained(tmp_path / str(i))), logits(model))


def test_skip_and_home(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ValueError, match="'proj', which matches no layer"):
        run("quantize", llama, "~/out", "--skip", "proj")
    assert "6 layers" in run("quantize", llama, "~/out", "--skip", "q_proj", "--skip", "mlp")
    assert (tmp_path / "out/config.json").exists()


def test_missing_weights_are_an_error(samples):
    with pytest.raises(ValueError, match=r"quark-mxfp4: it lacks \d+ of the model's weights"):
        agt.from_pretrained(samples / "quark-mxfp4")


def test_never_overwrites_or_leaves_half(llama, tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes", llama):
        with pytest.raises(FileExistsError):
            run("quantize", llama, taken)

    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        converting.Conversion(llama, tmp_path / "out", ag.FORMATS["mxfp4"], None, ()).run(interrupt)
    assert [x.name for x in tmp_path.iterdir()] == ["notes"]


def test_bad_models_are_refused(samples, tmp_path):
    with pytest.raises(ValueError, match="in mxfp4 already"):
        run("quantize", samples / "quark-mxfp4", tmp_path / "out")
    ag.save(tmp_path / "nan", {"a.weight": np.full((4, 32), np.nan, np.float32)})
    with pytest.raises(ValueError, match=r"a\.weight holds a NaN"):
        run("quantize", tmp_path / "nan", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_converting_holds_a_few_tensors(tmp_path):
    one = np.ones((512, 2048), np.float32)
    ag.save(tmp_path / "plain", {f"layer{i}.weight": one for i in range(40)})
    run("quantize", tmp_path / "plain", tmp_path / "warm", "--format", "mxfp8")
    tracemalloc.start()
    run("quantize", tmp_path / "plain", tmp_path / "small", "--format", "mxfp8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert one.nbytes < peak < 3 * one.nbytes


def test_inspect(llama, tmp_path):
    run("quantize", llama, out := tmp_path / "out", "--format", "mxfp6_e3m2")
    assert "6.25" in run("inspect", out) and "SQNR" not in run("inspect", out)
    report = run("inspect", out, "--original", llama, "--plot", tmp_path / "errors.png")
    assert "###" in report and "Pooled SQNR of 14 layers: 25." in report
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_chat(capsys):
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns="config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    chat = runpy.run_path(str(Path(__file__).parents[2] / "examples/chat.py"))["main"]
    chat("What is the capital of France?", tokens=12)
    assert "Paris" in capsys.readouterr().out
    model = agt.from_pretrained(name, "mxfp6", dtype=torch.float32)
    plain = with_values_of(model, Auto.from_pretrained(name, dtype=torch.float32))
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-3, atol=1e-3)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fused_layers_share_a_tensor_scale(kind, tmp_path):
    model = random_model(kind)
    model.model.layers[0].self_attn.v_proj.weight.data *= 0.25
    model.save_pretrained(tmp_path / "plain")
    arguments = "--format", "nvfp4", "--layout", "compressed-tensors"
    run("quantize", tmp_path / "plain", tmp_path / "out", *arguments)
    ours, original = ag.load(tmp_path / "out"), ag.load(tmp_path / "plain")
    mlp = ("mlp.gate_proj", "mlp.up_proj")
    mlp = mlp if kind == "llama" else [f"block_sparse_moe.experts.3.w{i}" for i in (1, 3)]
    for group in ([f"self_attn.{x}_proj" for x in "qkv"], mlp):
        names = [f"model.layers.0.{x}.weight" for x in group]
        amax = max(abs(original[name]).max() for name in names)
        for name in names:
            assert ours[name].tensor_scale == pytest.approx(amax / (6 * 448), 1e-6)
            miss = abs(ours[name].dequantize() - original[name]).max()
            assert miss < 0.2 * abs(original[name]).max()


@pytest.mark.parametrize(
    "arguments",
    [("--format", x) for x in ("nvfp4", "mxfp8", "fp8_block")]
    + [("--skip", x) for x in ("w2", "w3", "down_proj", "1.block_sparse_moe.experts.4.w1")],
)
def test_experts_that_transformers_would_misread(arguments, tmp_path):
    random_model("mixtral").save_pretrained(tmp_path / "plain")
    report = run("quantize", tmp_path / "plain", out := tmp_path / "out", *arguments)
    assert "would misread" in report
    assert "quant_method" not in config_of(out)
    model, plain = agt.from_pretrained(out), random_model("mixtral")
    assert isinstance(model.model.layers[1].mlp.experts, agt.Experts)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(agt.from_pretrained(tmp_path / "again")), logits(model))
    files = {
        k: torch.tensor(getattr(x, "dequantize", lambda x=x: x)()) for k, x in ag.load(out).items()
    }
    close(
        logits(model),
        logits(type(plain).from_pretrained(None, config=plain.config, state_dict=files)),
    )


def test_targets_and_ignore_name_the_modules(tmp_path):
    from compressed_tensors.utils import match_named_modules

    vision = transformers.CLIPVisionConfig(
        **SMALL, intermediate_size=64, image_size=28, patch_size=14
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**LLAMA)
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "plain")
    skips = "--skip", "vision_tower", "--skip", "1.mlp.down_proj"
    run("quantize", tmp_path / "plain", out := tmp_path / "out", "--format", "fp8_row", *skips)
    linear = {name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    packed = {
        name for name, x in agt.from_pretrained(out).named_modules() if isinstance(x, agt.Linear)
    }
    assert len(packed) == 15 and set(config_of(out)["ignore"]) == linear - packed
    targets = config_of(out)["config_groups"]["group_0"]["targets"]
    assert {name for name, _ in match_named_modules(model, targets)} == packed


def test_names_alone_choose_what_transformers_would(llama):
    from anygemm.transformers.selection import by_architecture

    checkpoint, config = ag.load(llama), json.loads((llama / "config.json").read_text())
    tensors, skip = converting.dense_entries(checkpoint), ["0.mlp"]
    assert selection.names_tell_all(tensors, config)
    ours, theirs = selection.by_names(tensors, config, skip), by_architecture(checkpoint, skip)
    assert ours.modules == theirs.modules and sorted(ours.left) == sorted(theirs.left)


def test_the_folder_keeps_its_permissions_and_sub_folders(tmp_path):
    source, out = tmp_path / "model", tmp_path / "model/out"
    kept = ["1_Pooling/config.json", "2_Dense/model.safetensors", "adapter_model.safetensors"]
    for name in (*kept, "onnx/model.onnx", ".git/config", "pytorch_model.bin"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    ag.save(source / "model.safetensors", {"a.weight": np.ones((32, 32), np.float32)})
    out.mkdir(0o700)
    assert "onnx, pytorch_model.bin" in run("quantize", source, out)
    found = {str(x.relative_to(out)) for x in out.rglob("*") if x.is_file()}
    assert found == {*kept, "config.json", "model.safetensors"} and not (out / "out").exists()
    assert all((out / name).read_text() == name for name in kept)
    assert out.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_leaves_nothing(name, llama, tmp_path, monkeypatch):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    try:
        run("quantize", llama, tmp_path / "out", status=128 + number)
        assert not list(tmp_path.iterdir())
        signal.signal(number, signal.SIG_IGN)  # as nohup does
        run("quantize", llama, tmp_path / "out")
    finally:
        signal.signal(number, before)
