"""Adapters on packed layers, from preparing to merging."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from test_models import LLAMA, TOKENS, Auto, close, logits, random_model, with_values_of
from test_transformers import packed

import anygemm.torch as agt

TARGETS = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_proj"]}


def adapted(model, targets, **options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.02)
    return model


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("kind", TARGETS)
def test_merging_keeps_the_adapter(kind, dora, safe, tmp_path):
    base = agt.quantize_(random_model(kind), "mxfp4")
    before, count = logits(base), len(packed(base))
    plain = adapted(with_values_of(base, random_model(kind)), TARGETS[kind], use_dora=dora)
    model = adapted(base, TARGETS[kind], use_dora=dora)
    expected = logits(model)
    assert len(packed(model)) == count and (expected - before).abs().max() > 0.01
    close(expected, logits(plain))
    merged = model.merge_and_unload(safe_merge=safe)
    assert len(packed(merged)) == count - 4
    close(logits(merged), expected)
    merged.save_pretrained(tmp_path)
    close(logits(Auto.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_model_merged_everywhere_is_a_plain_one(kind, tmp_path):
    model = adapted(agt.quantize_(random_model(kind), "mxfp4"), "all-linear")
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    close(logits(Auto.from_pretrained(tmp_path)), expected)


def test_prepared_trained_saved_and_loaded(tmp_path):
    agt.quantize_(random_model("llama"), "mxfp6").save_pretrained(tmp_path / "base")
    base = peft.prepare_model_for_kbit_training(agt.from_pretrained(tmp_path / "base"))
    model = adapted(base, ["q_proj"], task_type="CAUSAL_LM", use_dora=True).train()
    assert base.is_gradient_checkpointing
    model(TOKENS, labels=TOKENS).loss.backward()
    trained = [x for x in model.parameters() if x.requires_grad]
    assert len(trained) == 6 and all(x.grad.abs().max() > 0 for x in trained)
    model.eval().save_pretrained(tmp_path / "adapter")
    back = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert len(packed(back)) == 14 and torch.equal(logits(back), logits(model))


@pytest.mark.parametrize("kind", TARGETS)
def test_quantizing_under_an_adapter(kind):
    model = adapted(random_model(kind), TARGETS[kind])
    trained = {name for name, x in model.named_parameters() if x.requires_grad}
    expected = logits(agt.quantize_(model, "mxfp4"))
    assert {name for name, x in model.named_parameters() if x.requires_grad} == trained
    assert len(packed(model)) == len(packed(agt.quantize_(random_model(kind), "mxfp4")))
    close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering", "MaskedLM"])
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_task_heads_stay_trainable(kind, task):
    config = transformers.AutoConfig.for_model(kind, **LLAMA)
    model = agt.quantize_(getattr(transformers, f"AutoModelFor{task}").from_config(config), "mxfp6")
    assert len(packed(model)) >= 12 and all(x.startswith(f"{kind}.") for x in packed(model))


def test_an_adapter_on_the_experts_parameters(tmp_path):
    random_model("gpt_oss").save_pretrained(tmp_path)
    dense = adapted(random_model("gpt_oss"), ["q_proj"], target_parameters=["experts.down_proj"])
    dense.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="skip='experts'"):
        peft.PeftModel.from_pretrained(agt.from_pretrained(tmp_path, "mxfp8"), tmp_path / "adapter")
    base = agt.from_pretrained(tmp_path, "mxint8", skip="experts")
    found = logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    assert (found - logits(dense)).norm() < 0.1 * logits(dense).norm()


def test_a_layer_that_is_to_be_saved_is_trained():
    model = agt.quantize_(random_model("llama"), "mxfp6")
    model = adapted(model, ["q_proj"], modules_to_save=["o_proj"]).train()
    model(TOKENS, labels=TOKENS).loss.backward()
    saved = [x for name, x in model.named_parameters() if "o_proj.modules_to_save" in name]
    assert saved and all(x.grad.abs().max() > 0 for x in saved)
