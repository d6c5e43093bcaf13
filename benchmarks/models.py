"""Every figure in docs/models.md. Needs anygemm[transformers].

Usage: python benchmarks/models.py OUT.json [SECTION ...]

`gpu_decoding` needs a GPU, and runs only if it is named.
"""

import copy
import hashlib
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import anygemm as ag
from anygemm.bench import Rival, describe_machine, race, use_threads
from anygemm.torch import Linear, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
"""Debian and Ubuntu have it. The model has probably seen it, which shifts every row alike."""
WINDOW, WINDOWS = 512, 8
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def small_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def quality():
    original, text = small_model(), TEXT.read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())).input_ids
    windows = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, 1, WINDOW)

    def perplexity(model):
        return math.exp(sum(float(model(x, labels=x).loss) for x in windows) / WINDOWS)

    yield {"text": hashlib.sha256(text.encode()).hexdigest(), "perplexity": perplexity(original)}
    for name, format in ag.FORMATS.items():
        is_mx = format.scale.name == "e8m0"
        for rule in ("floor", "even", "ceil", "rceil", "mse") if is_mx else (None, "mse"):
            model = quantize_(copy.deepcopy(original), format, rule=rule)
            pairs = [
                (original.get_submodule(path).weight.double(), layer.weight)
                for path, layer in model.named_modules()
                if isinstance(layer, Linear)
            ]
            signal = sum(float(w.square().sum()) for w, _ in pairs)
            noise = sum(float((w - q.dequantize()).square().sum()) for w, q in pairs)
            yield {
                "format": name,
                "rule": rule,
                "layers": len(pairs),
                "megabytes": sum(q.nbytes for _, q in pairs) / 1e6,
                "sqnr": 10 * math.log10(signal / noise),
                "perplexity": perplexity(model),
            }


def cpu_decoding():
    """Through `generate`, a token at a time. The output layer stays in float32."""
    original, tokens = small_model(), 16
    models = {"float32": original}
    models |= {format: quantize_(copy.deepcopy(original), format) for format in ("mxfp4", "mxfp6")}
    prompt = torch.tensor([[1]])
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    rivals = {
        name: Rival(lambda i, model=model: model.generate(prompt, **lengths))
        for name, model in models.items()
    }
    for threads in sorted({1, ag.get_num_threads()}):
        use_threads(threads)
        rates = {name: tokens / seconds for name, seconds in race(rivals, "cpu").items()}
        yield {"threads": threads, "tokens a second": rates}


def gpu_decoding():
    """One step of transformers' Llama, with random weights and a cache of 256 tokens."""
    config, length = transformers.LlamaConfig(**LLAMA_8B), 256
    with torch.device("cuda"):
        original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        token, position = torch.tensor([[1]]), torch.tensor([[length - 1]])
        mask = torch.zeros(1, 1, 1, length, dtype=torch.bfloat16)
        cache = _FullCache(config, length)
    models = {"bfloat16": original.eval(), "mxfp4": quantize_(copy.deepcopy(original), "mxfp4")}
    for name, layer in models["mxfp4"].named_modules():
        if isinstance(layer, Linear):
            original.get_submodule(name).weight.copy_(layer.weight.dequantize("bfloat16"))

    def step(model):
        return model(token, mask, position, past_key_values=cache).logits

    for fused in (False, True):
        if fused:
            _fuse_small_operations()
        theirs, ours = (step(model).float() for model in models.values())
        error = float((ours - theirs).norm() / theirs.norm())
        assert error < 0.15, error
        rivals = {name: Rival(lambda i, model=model: step(model)) for name, model in models.items()}
        rates = {name: 1 / seconds for name, seconds in race(rivals, "cuda").items()}
        yield {"fused": fused, "tokens a second": rates, "error": error}


class _FullCache(transformers.Cache):
    """Every step writes the last place, so that a graph can be replayed."""

    def __init__(self, config, length):
        super().__init__(layers=[])
        shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads, length)
        self.held = torch.randn(*shape, config.head_dim, dtype=torch.bfloat16)

    def update(self, keys, values, layer, *others, **options):
        self.held[layer, 0, :, :, -1:], self.held[layer, 1, :, :, -1:] = keys, values
        return self.held[layer].unbind()


def _fuse_small_operations():
    """In both models alike, as a server would: the norms and the rotary embedding."""
    llama = transformers.models.llama.modeling_llama
    llama.apply_rotary_pos_emb = torch.compile(llama.apply_rotary_pos_emb)
    llama.LlamaRMSNorm.forward = lambda norm, x: torch.nn.functional.rms_norm(
        x, norm.weight.shape, norm.weight, norm.variance_epsilon
    )


def converting():
    """The peak memory of `anygemm quantize`, on SmolLM2's shape and on ten times its size."""
    script = (
        "import anygemm.cli, atexit, pathlib;"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text()));"
        "anygemm.cli.main()"
    )
    for layers in (30, 373):
        config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
        with torch.device("meta"):
            shapes = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "source")
            config.save_pretrained(source)
            ag.save(
                source / "model.safetensors",
                {k: torch.randn_like(x, device="cpu") for k, x in shapes},
            )
            command = [sys.executable, "-c", script, "quantize", source, Path(folder, "out")]
            done = subprocess.run([*command, "--format", "mxfp4"], capture_output=True, check=True)
            yield {
                "model megabytes": (source / "model.safetensors").stat().st_size / 1e6,
                "peak megabytes": int(done.stdout.partition(b"VmHWM:")[2].split()[0]) * 1024 / 1e6,
            }


SECTIONS = {f.__name__: f for f in (quality, cpu_decoding, converting, gpu_decoding)}


@torch.no_grad()
def main(path, *names):
    report = {"machine": describe_machine("cuda" if "gpu_decoding" in names else "cpu")}
    for name in names or list(SECTIONS)[:-1]:
        report[name] = []
        for row in SECTIONS[name]():
            report[name].append(row)
            print(row, flush=True)
            Path(path).write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
