"""transformers loads, and we supply the layers."""

import copy
import gc
import json
import shutil
import weakref

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import architectures
from safetensors.torch import load_file, save_file
from test_cli import run
from test_models import LLAMA, TOKENS, Auto, close, logits, random_model, with_values_of

import anygemm.torch as agt
from anygemm.transformers import AnygemmConfig

SLICE = "deepseek_v3 deepseek_v4 ernie4_5_moe gpt2 granitemoe hrm_text laguna llama4_text mamba"


def packed(model):
    return [name for name, x in model.named_modules() if isinstance(x, agt.Linear)]


@pytest.fixture
def plain(tmp_path):
    random_model("llama").save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


@pytest.mark.parametrize("kind", [*SLICE.split(), "mamba2", "nemotron_h"])
def test_an_architecture(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    *ours, theirs = architectures.outcomes(kind).values()
    assert ours == ["right"] * 3 and theirs in ("right", "refused: our own layout")


def test_auto_model_quantizes_and_comes_back(plain, tmp_path, device):
    config = AnygemmConfig("mxfp4", activations="mxfp8", skip="down_proj")
    model = Auto.from_pretrained(plain, quantization_config=config, device_map=device)
    twin = agt.quantize_(random_model("llama"), "mxfp4", activations="mxfp8", skip="down_proj")
    assert len(packed(model)) == 12 and torch.equal(logits(model), logits(twin.to(device)))
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    for load in (Auto.from_pretrained, agt.from_pretrained):
        back = load(tmp_path / "saved", device_map=device)
        assert packed(back) == packed(model) and torch.equal(logits(back), logits(model))


def test_transformers_own_arguments(plain):
    options = {"device_map": "auto", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = agt.from_pretrained(plain, "mxfp6", skip=["mlp"], revision="main", **options)
    assert model.config._attn_implementation == "eager" and model.config.rms_norm_eps == 0.5
    assert len(packed(model)) == 8 and model.half().dtype == torch.float16
    with pytest.raises(ValueError, match="offloads"):
        agt.from_pretrained(plain, "mxfp6", device_map={"": "disk"})


def test_counts_include_packed_weights_and_hold_nothing(plain):
    model, dense = agt.from_pretrained(plain, "mxfp4"), random_model("llama")
    weights = [model.get_submodule(name).weight for name in packed(model)]
    saved = sum(4 * np.prod(x.shape) - x.nbytes for x in weights)
    for each in (model, copy.deepcopy(model)):
        assert each.num_parameters() == dense.num_parameters()
        assert each.get_memory_footprint() == dense.get_memory_footprint() - saved
    gc.disable()
    try:
        layer = weakref.ref(model.model.layers[0].mlp.up_proj)
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_pipeline_and_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    transformers.BertTokenizer({x: i for i, x in enumerate(words)}).save_pretrained(tmp_path / "a")
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(**LLAMA)).save_pretrained(tmp_path / "a")
    library.SentenceTransformer(str(tmp_path / "a"), device="cpu").save(str(tmp_path / "b"))
    run("quantize", tmp_path / "b", tmp_path / "c", "--format", "mxint8")
    options = {"quantization_config": AnygemmConfig("mxint8")}
    dense, *ours = (
        library.SentenceTransformer(str(tmp_path / x), device="cpu", model_kwargs=y)
        for x, y in (("b", {}), ("b", dict(options)), ("c", {}))
    )
    first, second = (x.encode("a b a") for x in ours)
    assert all(len(packed(x)) == 13 for x in ours) and np.array_equal(first, second)
    assert 0 < abs(first - dense.encode("a b a")).max() < 0.02
    pipe = transformers.pipeline(
        "feature-extraction", str(tmp_path / "a"), device="cpu", model_kwargs=options
    )
    np.testing.assert_allclose(np.mean(pipe("a b a")[0], 0), first, atol=1e-5)


def test_a_new_head_on_a_saved_model(plain, tmp_path):
    agt.from_pretrained(plain, "mxfp4").save_pretrained(tmp_path / "saved")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert len(packed(model)) == 14 and model.score.weight.requires_grad


def test_from_a_pickled_checkpoint(plain):
    torch.save(load_file(plain / "model.safetensors"), plain / "pytorch_model.bin")
    (plain / "model.safetensors").unlink()
    model = Auto.from_pretrained(plain, quantization_config=AnygemmConfig("mxfp4"))
    assert torch.equal(logits(model), logits(agt.quantize_(random_model("llama"), "mxfp4")))
    with pytest.raises(ValueError, match="unpickled"):
        agt.from_pretrained(plain)


def test_saving_over_a_folder(plain, tmp_path):
    random_model("llama").save_pretrained(sharded := tmp_path / "sharded", max_shard_size="100KB")
    model = agt.from_pretrained(sharded, "mxfp8")
    model.save_pretrained(sharded)
    assert torch.equal(logits(agt.from_pretrained(sharded)), logits(model))
    # The old single file stays beside the new shards, and transformers prefers it.
    model.save_pretrained(plain, max_shard_size="100KB")
    for load in (Auto.from_pretrained, agt.from_pretrained):
        with pytest.raises(ValueError, match="older save"):
            load(plain)


def test_a_model_does_not_follow_its_file(plain):
    model = agt.from_pretrained(plain)
    with (plain / "model.safetensors").open("r+b") as file:
        file.write(bytes((plain / "model.safetensors").stat().st_size))
    assert torch.equal(logits(model), logits(random_model("llama")))


def test_layers_that_must_stay_float32(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, feed_forward_proj="gated-gelu")
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.arange(9)[None]
    for name, parameter in model.named_parameters():
        parameter.data *= 2e4 if ".wo." in name else 20 if ".wi_1." in name else 1
    model.save_pretrained(tmp_path / "plain")
    run("quantize", tmp_path / "plain", tmp_path / "small", "--format", "mxint8")
    for each in (
        agt.from_pretrained(tmp_path / "small", dtype="float16"),
        agt.from_pretrained(tmp_path / "plain", "mxint8", dtype="float16"),
        agt.quantize_(type(model).from_pretrained(tmp_path / "plain", dtype=torch.half), "mxint8"),
    ):
        found, expected = (x(ids, decoder_input_ids=ids).logits.detach() for x in (each, model))
        assert architectures.error(found.float(), expected) < 0.1


@pytest.mark.parametrize(
    "name", ["qwen3_moe-mixed", "gpt_oss-NVFP4_DEFAULT", "llama-W4A8_MXFP4_FP8"]
)
def test_modelopts_models(exports, name):
    """The reference decodes the file with PyTorch alone."""
    folder = exports / f"modelopt-{name}"
    raw, state = load_file(folder / "model.safetensors"), {}
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for key, x in raw.items():
        stem = key + ("_scale" if key.endswith("weight") else "_weight_scale")
        if stem not in raw:
            state |= {} if "_scale" in key else {key: x.float()}
            continue
        x, scales = (y.mT if y.ndim == 3 else y for y in (x, raw[stem]))
        scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        if x.dtype == torch.uint8:
            x = fp4[torch.stack([x & 15, x >> 4], -1).flatten(-2).long()]
            scales = scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)
        x = x.float() * scales * raw.get(f"{stem}_2", 1)
        state[key] = x.mT if x.ndim == 3 else x
    ours = agt.from_pretrained(folder, dtype="float32")
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    theirs = type(ours).from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    assert len(packed(ours)) >= 12
    close(logits(ours), logits(theirs))


def test_quarks_models(exports):
    model = agt.from_pretrained(exports / "quark-gpt-oss")
    expected = torch.from_numpy(np.load(exports / "quark-gpt-oss/logits.npy"))
    close(model(torch.arange(3, 35)[None]).logits.detach(), expected)
    with pytest.raises(ValueError, match=r"_proj\.bias.*does not fit"):
        agt.from_pretrained(exports / "quark-bias")


@pytest.mark.parametrize("format", ["fp8_row", "mxint8"])
@pytest.mark.parametrize(
    ("name", "is_harmless"),
    [
        ("R1.weight", False),
        ("lm_head.smooth_scale", False),
        ("model.layers.0.mlp.down_proj.smooth_input_scale", False),
        ("model.layers.0.self_attn.R2.weight", False),
        ("model.layers.0.mlp.down_proj.smooth_scale", False),
        ("model.layers.1.mlp.act_fn.scales", False),
        ("model.layers.0.mlp.down_proj.bias", False),
        ("model.layers.0.self_attn.k_scale", True),
        ("model.layers.0.self_attn.k_proj.output_scale", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", True),
        ("model.layers.2.eh_proj.weight", True),
    ],
)
def test_every_tensor_is_accounted_for(plain, tmp_path, format, name, is_harmless):
    run("quantize", plain, out := tmp_path / "out", "--format", format)
    expected = logits(agt.from_pretrained(out))
    tensors = load_file(out / "model.safetensors") | {name: torch.full((128,), 2.0)}
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    if is_harmless:
        assert torch.equal(logits(agt.from_pretrained(out)), expected)
    else:
        with pytest.raises(ValueError, match=name):
            agt.from_pretrained(out)


def test_what_the_original_did_not_use_stays_unused(plain, tmp_path):
    tensors = load_file(plain / "model.safetensors") | {"v_head.weight": torch.ones(32, 32)}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    run("quantize", plain, tmp_path / "out")
    model = agt.from_pretrained(tmp_path / "out")
    close(logits(model), logits(with_values_of(model, random_model("llama"))))


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "mixtral"])
def test_a_whole_model_is_dequantized(kind, tmp_path):
    random_model(kind).save_pretrained(tmp_path / "plain")
    for i, undo in enumerate((agt.dequantize_, lambda model: model.dequantize())):
        model = agt.from_pretrained(tmp_path / "plain", "mxfp4")
        expected = logits(model)
        assert not packed(undo(model)) and all(x.requires_grad for x in model.parameters())
        close(logits(model), expected)
        model.save_pretrained(tmp_path / str(i))
        assert "quantization_config" not in (tmp_path / f"{i}/config.json").read_text()
        close(logits(Auto.from_pretrained(tmp_path / str(i))), expected)


def test_fp8_experts_lie_as_their_parameter_does(tmp_path):
    model, tensors = random_model("gpt_oss"), {}
    for name, x in model.state_dict().items():
        tensors[name] = x
        if x.ndim == 3:
            tensors[name] = (x * 8).to(torch.float8_e4m3fn)
            scales = torch.rand(len(x), -(-x.shape[1] // 32), -(-x.shape[2] // 32)) / 4
            tensors[f"{name}_scale_inv"] = scales
            x.copy_(
                tensors[name].float() * scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
            )
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = model.config.to_dict() | {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config))
    close(logits(agt.from_pretrained(tmp_path)), logits(model))


def test_an_adapter_beside_the_model(plain, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(random_model("llama"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", plain, dirs_exist_ok=True)
    close(logits(agt.from_pretrained(plain)), logits(adapted))
    run("quantize", plain, tmp_path / "out", "--format", "mxfp4")
    expected = logits(agt.quantize_(adapted, "mxfp4"))
    for model in (agt.from_pretrained(plain, "mxfp4"), agt.from_pretrained(tmp_path / "out")):
        close(logits(model), expected)


def test_fused_experts_are_one_entry(exports):
    checkpoint = ag.load(exports / "modelopt-gpt_oss-NVFP4_DEFAULT")
    assert checkpoint["model.layers.0.mlp.experts.down_proj.weight"].shape == (4, 128, 256)
    assert not [name for name in checkpoint if "scale" in name]


def test_one_tower_of_a_model(tmp_path):
    torch.manual_seed(0)
    tower = LLAMA | {"image_size": 28, "patch_size": 14}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=LLAMA, vision_config=tower))
    model.save_pretrained(tmp_path / "plain")
    run("quantize", tmp_path / "plain", tmp_path / "command", "--format", "mxint8")
    agt.quantize_(model.eval(), "mxint8").save_pretrained(tmp_path / "saved")
    for name in ("command", "saved"):
        alone = transformers.CLIPTextModel.from_pretrained(tmp_path / name)
        close(alone(TOKENS).last_hidden_state, model.text_model(TOKENS).last_hidden_state)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_saving_a_model_that_was_quantized_in_parts(kind, tmp_path):
    model = random_model(kind)
    agt.quantize_(model.model.layers[0], "mxfp4", activations="mxfp4")
    agt.quantize_(model.model.layers[1], "mxfp6")
    model.save_pretrained(tmp_path / "whole")
    back = agt.from_pretrained(tmp_path / "whole")
    assert torch.equal(logits(back), logits(model))
    assert torch.equal(
        logits(Auto.from_pretrained(tmp_path / "whole", config=back.config)), logits(model)
    )
    back.model.save_pretrained(tmp_path / "base")
    base = transformers.AutoModel.from_pretrained(tmp_path / "base")
    assert torch.equal(base(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)
