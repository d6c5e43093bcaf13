"""`anygemm inspect`: sizes, and perplexity and KL divergence on a text."""

import re
import shutil

import numpy as np
import pytest
from test_cli import run

import anygemm as ag

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = np.random.default_rng(0).integers(1, 48, 103).tolist()
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 50}


def save_tokenizer(folder, with_bos):
    vocabulary = {f"w{i}": i for i in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if with_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "w0 $A", special_tokens=[("w0", 0)]
        )
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w0")
    fast.save_pretrained(folder)


def save_model(folder, **changes):
    torch.manual_seed(0)
    options = SIZES | {"max_position_embeddings": 48, "initializer_range": 0.1} | changes
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**options)).save_pretrained(folder)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    save_model(folder / "plain")
    run("quantize", folder / "plain", folder / "small", "--format", "int4_zp")
    (folder / "text").write_text(" ".join(f"w{i}" for i in WORDS))
    return folder


def assert_figures(report, kept, exact, windows):
    """Checks a report against two dense models, which transformers runs alone."""
    losses, divergences, same = [], [], []
    with torch.no_grad():
        for tokens in (torch.tensor([window]) for window in windows):
            results = [model(tokens, labels=tokens) for model in (kept, exact)]
            losses += [[x.loss.item() for x in results]] * (tokens.numel() - 1)
            q, p = (torch.distributions.Categorical(logits=x.logits[0, :-1]) for x in results)
            divergences += torch.distributions.kl_divergence(p, q).tolist()
            same += (p.mode == q.mode).tolist()
    expected = len(same), *np.exp(np.mean(losses, 0)), np.mean(divergences), 100 * np.mean(same)
    pattern = r"On (\d+) tokens.*Perplexity: (\S+), against (\S+).*: (\S+) nats.*: (\S+)%"
    found = [float(figure) for figure in re.search(pattern, report, re.DOTALL).groups()]
    np.testing.assert_allclose(found[:4], expected[:4], rtol=2e-4)
    assert found[4] == round(expected[4], 2)


@pytest.mark.parametrize(
    ("with_bos", "options", "windows"),
    [
        (False, ("--window", 34), [WORDS[:34], WORDS[34:68], WORDS[68:102]]),
        (True, (), [[0, *WORDS[:47]], [0, *WORDS[47:94]], [0, *WORDS[94:]]]),
    ],
)
def test_perplexity_and_kl_divergence(made, tmp_path, with_bos, options, windows, device):
    save_tokenizer(original := shutil.copytree(made / "plain", tmp_path / "plain"), with_bos)
    options = "--original", original, "--text", made / "text", "--device", device, *options
    report = run("inspect", made / "small", *options)
    exact, kept = (transformers.LlamaForCausalLM.from_pretrained(original) for _ in range(2))
    for name, tensor in ag.load(made / "small").items():
        if isinstance(tensor, ag.QuantizedTensor):
            kept.get_parameter(name).data = torch.from_numpy(tensor.dequantize())
    assert_figures(report, kept, exact, windows)
    assert "Pooled SQNR" in report


@pytest.mark.filterwarnings("ignore:1 quantized tensors, such as token_embd")
def test_a_gguf_file_beside_a_folder(made, integer_exports, tmp_path):
    pytest.importorskip("gguf")
    file, load = (
        integer_exports / "llama-Q4_K_M.gguf",
        transformers.LlamaForCausalLM.from_pretrained,
    )
    save_model(tmp_path, vocab_size=48)
    save_tokenizer(tmp_path, with_bos=False)
    report = run("inspect", file, "--original", tmp_path, "--text", made / "text", "--window", 40)
    kept = load(file.parent, gguf_file=file.name, dtype=torch.float32)
    assert_figures(report, kept, load(tmp_path), [WORDS[:40], WORDS[40:80], WORDS[80:]])
    with pytest.raises(ValueError, match="no quantized layer that"):
        run("inspect", file, "--original", tmp_path)


def test_what_a_text_needs(made, tmp_path):
    def refused(message, *options, text=made / "text"):
        with pytest.raises(ValueError, match=message):
            run("inspect", made / "small", "--text", text, *options)

    refused("needs --original")
    refused("needs a tokenizer", "--original", made / "plain")
    save_model(other := tmp_path / "other", vocab_size=60)
    save_tokenizer(other, with_bos=False)
    refused("vocabularies of 50 and 60", "--original", other)
    for message, contents in (("too short", b"w3"), ("not UTF-8", b"\xff")):
        (tmp_path / "text").write_bytes(contents)
        refused(message, "--original", other, text=tmp_path / "text")


def test_sizes_count_every_plane(tmp_path):
    weights = np.ones((64, 256), np.float32)
    ag.save(path := tmp_path / "w.safetensors", {"w": ag.quantize(weights, "int4_zp")})
    assert re.search(r"int4_zp +64 x 256 +8.4 KiB +4.19", run("inspect", path))
