"""`head=` packs the embedding and the output layer, once if they are tied."""

import copy
import json
import pickle

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import architectures
from safetensors.torch import load_file, save_file
from test_cli import run
from test_models import TOKENS, Auto, close, logits, random_model, with_values_of

import anygemm.torch as agt
from anygemm.transformers import AnygemmConfig

HEAD = "int8_row"


def ends(model):
    return model.get_input_embeddings(), model.get_output_embeddings()


def is_held_once(model):
    table, output = ends(model)
    return table._data.data_ptr() == output._data.data_ptr()


def packed_llama():
    return agt.quantize_(random_model("llama"), "mxfp4", head=HEAD)


def rounded(ours, plain):
    """Gives the plain model our values, and rounds its own head independently."""
    values = [ag.quantize(x.weight.detach(), HEAD).dequantize() for x in ends(plain)]
    with_values_of(ours, plain)
    for layer, each in zip(ends(plain), values, strict=True):
        layer.weight.data = each
    return plain


@pytest.mark.parametrize(("kind", "is_tied"), [("llama", True), ("gpt2", True), ("mixtral", False)])
def test_every_way_in_and_out(kind, is_tied, tmp_path, device):
    random_model(kind).save_pretrained(plain := tmp_path / "plain")
    options = "--format", "mxfp4", "--rule", "floor", "--head", HEAD
    assert "Only anygemm reads it" in run("quantize", plain, tmp_path / "command", *options)
    first = agt.quantize_(random_model(kind), "mxfp4", rule="floor", head=HEAD).to(device)
    first.save_pretrained(tmp_path / "saved")
    config = AnygemmConfig("mxfp4", rule="floor", head=HEAD)
    expected = logits(rounded(first, random_model(kind)))
    for model in (
        first,
        agt.from_pretrained(plain, "mxfp4", rule="floor", head=HEAD, device=device),
        Auto.from_pretrained(plain, quantization_config=config, device_map=device),
        agt.from_pretrained(tmp_path / "command", device=device),
        Auto.from_pretrained(tmp_path / "saved").to(device),
        pickle.loads(pickle.dumps(first)),
        copy.deepcopy(first).cpu(),
    ):
        model.tie_weights()
        close(logits(model), expected)
        assert is_held_once(model) == is_tied
        assert model.num_parameters() == random_model(kind).num_parameters()
    for folder in (tmp_path / "command", tmp_path / "saved"):
        scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
        assert scheme == {"layout": "anygemm", "format": "mxfp4", "head": HEAD}
        assert ("lm_head.weight" in ag.load(folder)) != is_tied
    assert "Pooled SQNR" in run("inspect", tmp_path / "command", "--original", plain)


def test_a_tie_lasts_through_states_and_dequantizing():
    model, other = packed_llama(), agt.quantize_(random_model("llama"), "mxfp4", head="mxfp4")
    state, expected = model.state_dict(), logits(model)
    packed = [state[f"{x}.weight.anygemm.packed"] for x in ("lm_head", "model.embed_tokens")]
    assert packed[0].data_ptr() == packed[1].data_ptr()
    other.load_state_dict(state)
    assert is_held_once(other) and torch.equal(logits(other), expected)
    dense_head = agt.quantize_(random_model("llama"), "mxfp4")
    dense_head.load_state_dict(state)
    close(logits(dense_head), expected)
    table, output = ends(agt.dequantize_(model))
    assert table.weight is output.weight and type(table) is torch.nn.Embedding
    close(logits(model), expected)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_file_that_has_a_tied_weight_twice(factor, tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = agt.from_pretrained(tmp_path, "mxfp4", head=HEAD)
    model.save_pretrained(tmp_path / "again")
    for each in (model, agt.from_pretrained(tmp_path / "again")):
        assert is_held_once(each) == (factor == 1)
        close(logits(each), factor * logits(packed_llama()))


def test_a_scaled_embedding_stays_scaled(tmp_path, device):
    plain = architectures.tiny_model("gemma3_text", tmp_path)
    ours = agt.from_pretrained(tmp_path, head=HEAD, device=device)
    close(logits(ours), logits(rounded(ours, plain)))
    (table, _), (theirs, _), tokens = ends(ours), ends(plain), TOKENS.to(device)
    assert isinstance(table, agt.Embedding) and table.padding_idx == theirs.padding_idx
    for call in (
        torch.compile(table, fullgraph=True, backend="aot_eager"),
        torch.export.export(table, (tokens,)).module(),
        pickle.loads(pickle.dumps(table)),
    ):
        assert torch.equal(call(tokens).cpu(), theirs(TOKENS))
    assert torch.equal(table.weight[3, :].cpu(), theirs.weight[3, :])
    assert table.bfloat16()(tokens).dtype == torch.bfloat16
    assert type(ends(agt.dequantize_(ours))[0]) is type(theirs)


@pytest.mark.parametrize("kind", ["bart", "bert", "inkling_text", "olmo"])
def test_an_architecture(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    found = architectures.outcomes(kind, HEAD, HEAD)
    assert list(found.values()) == ["right"] * 3 + ["refused: our own layout"]


def test_a_model_that_has_no_other_parameter(tmp_path):
    names = list(architectures.tiny_model("olmo", tmp_path).state_dict())
    model = agt.from_pretrained(tmp_path, "mxfp4", head=HEAD).bfloat16()
    model.load_state_dict(model.state_dict())
    assert model.dtype == torch.bfloat16
    assert model.generate(TOKENS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 9)
    assert sorted(dict(agt.dequantize_(model).named_parameters())) == sorted(names)


def test_a_whole_model_compiles():
    model = packed_llama()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(logits(compiled), logits(model))


def test_resizing_makes_the_head_dense():
    model = packed_llama()
    expected = logits(model)
    model.resize_token_embeddings(60, mean_resizing=False)
    close(logits(model)[..., :50], expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def add_through_a_name(model):
    weight = model.lm_head.weight
    weight += 0.5


def scale_a_projection(model):
    model.model.layers[0].mlp.up_proj.weight *= 3


def set_a_row(model):
    model.get_input_embeddings().weight[TOKENS[0, 0]] = 1.0


def assign_a_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape))


def tie_to_a_new_embedding(model):
    model.set_input_embeddings(torch.nn.Embedding(*model.lm_head.weight.shape))
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize(
    "write",
    [add_through_a_name, scale_a_projection, set_a_row, assign_a_parameter, tie_to_a_new_embedding],
)
def test_a_write_does_what_it_does_to_a_dense_model(write):
    ours, plain = packed_llama(), agt.dequantize_(packed_llama())
    before = logits(ours)
    for model in (ours, plain):
        torch.manual_seed(0)
        with torch.no_grad():
            write(model)
    assert not torch.allclose(before, logits(plain), atol=1e-3)
    close(logits(ours), logits(plain))


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens"]}])
def test_lora_trains_around_a_packed_head(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["up_proj"] + ["embed_tokens"] * (not options), **options
    )
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(packed_llama()), config)
    close(logits(model), logits(packed_llama()))
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


def test_what_is_skipped_or_refused(tmp_path):
    untied = agt.quantize_(random_model("mixtral"), "mxfp4", head=HEAD, skip="embed_tokens")
    assert [type(x) for x in ends(untied)] == [torch.nn.Embedding, agt.Linear]
    tied = agt.quantize_(random_model("llama"), "mxfp4", head=HEAD, skip="lm_head")
    assert [type(x) for x in ends(tied)] == [torch.nn.Embedding, torch.nn.Linear]
    with pytest.raises(ValueError, match="names no plain embedding"):
        agt.quantize_(torch.nn.Sequential(torch.nn.Linear(32, 32)), "mxfp4", head=HEAD)
    for token in (-100, -1, 50):
        with pytest.raises(IndexError):
            packed_llama().model.embed_tokens(torch.tensor([token]))
    random_model("llama").save_pretrained(tmp_path / "plain")
    options = "--head", HEAD, "--layout", "compressed-tensors"
    with pytest.raises(ValueError, match="quantized head"):
        run("quantize", tmp_path / "plain", tmp_path / "out", *options)


@pytest.mark.gpu
def test_a_look_up_in_a_cuda_graph(no_old_graphs):
    table, tokens = packed_llama().cuda().model.embed_tokens, TOKENS.cuda()
    table(tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = table(tokens)
    tokens += 1
    graph.replay()
    assert torch.equal(found, table.dequantize()[tokens])
