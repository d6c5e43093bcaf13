"""Every figure in docs/models.md. Needs anygemm[transformers].

Usage: python benchmarks/models.py OUT.json [SECTION ...]

`gpu_decoding` and `gpu_fused_norms` need a GPU, and run only if they are named.
"""

import copy
import functools
import hashlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from shapes import LLAMA_8B

import anygemm as ag
from anygemm.bench import Rival, describe_machine, race, use_threads
from anygemm.torch import Embedding, Linear, from_pretrained, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
"""Debian and Ubuntu have it. The model has probably seen it, which shifts every row alike."""
WINDOW, WINDOWS = 512, 8
HEAD = "int8_row"


def small_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def perplexity(model):
    text = " ".join(TEXT.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    windows = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, 1, WINDOW)
    return math.exp(sum(float(model(x, labels=x).loss) for x in windows) / WINDOWS)


def quality():
    original = small_model()
    yield {
        "text": hashlib.sha256(TEXT.read_bytes()).hexdigest(),
        "perplexity": perplexity(original),
    }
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


def head_quality():
    """Only the tied embedding and output layer are quantized."""
    for head in ("int8_row", "mxint8", "fp8_row", "mxfp6", "mxfp4"):
        model = from_pretrained(MODEL, head=head, dtype=torch.float32)
        megabytes = model.lm_head.weight.nbytes / 1e6
        yield {"head": head, "megabytes": megabytes, "perplexity": perplexity(model)}


def generate(model, tokens):
    prompt = torch.tensor([[1]], device=model.device)
    return model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)


def cpu_decoding():
    """Through `generate`, a token at a time."""
    original, tokens = small_model(), 16
    models = {"float32": original, "mxfp4, dense head": quantize_(copy.deepcopy(original), "mxfp4")}
    models |= {x: quantize_(copy.deepcopy(original), x, head=HEAD) for x in ("mxfp4", "mxfp6")}
    rivals = {
        name: Rival(lambda i, model=model: generate(model, tokens))
        for name, model in models.items()
    }
    for threads in sorted({1, ag.get_num_threads()}):
        use_threads(threads)
        rates = {name: tokens / seconds for name, seconds in race(rivals, "cpu").items()}
        yield {"threads": threads, "tokens a second": rates}


def gpu_decoding():
    """transformers' Llama as it is: one step under a CUDA graph, and then plain `generate`."""
    yield _graph_step()
    tokens = 24

    def lap(model):
        start = time.perf_counter()
        generate(model, tokens).cpu()
        return tokens / (time.perf_counter() - start)

    laps = [{name: lap(model) for name, model in _llamas().items()} for _ in range(6)]
    # The first lap compiles.
    rates = {name: statistics.median(x[name] for x in laps[1:]) for name in _llamas()}
    yield {"way": "generate", "tokens a second": rates}


def gpu_fused_norms():
    """The step under a graph again. It patches transformers, so name it last."""
    _fuse_small_operations()
    yield _graph_step()


@functools.cache
def _llamas():
    """Gives a model with random weights in bfloat16 and in MXFP4, both with the same values."""
    config = transformers.AutoConfig.for_model(**LLAMA_8B, pad_token_id=0)
    with torch.device("cuda"):
        original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ours = quantize_(copy.deepcopy(original.eval()), "mxfp4", head=HEAD)
    for name, layer in ours.named_modules():
        if isinstance(layer, Linear | Embedding):
            original.get_submodule(name).weight.copy_(layer.dequantize())
    return {"bfloat16": original, "mxfp4": ours}


def _graph_step():
    """Times one step with a cache of 256 tokens."""
    models, length = _llamas(), 256
    with torch.device("cuda"):
        token, position = torch.tensor([[1]]), torch.tensor([[length - 1]])
        mask = torch.zeros(1, 1, 1, length, dtype=torch.bfloat16)
        cache = _FullCache(models["bfloat16"].config, length)

    def step(model):
        return model(token, mask, position, past_key_values=cache).logits

    theirs, ours = (step(model).float() for model in models.values())
    error = float((ours - theirs).norm() / theirs.norm())
    assert error < 0.15, error
    rivals = {name: Rival(lambda i, model=model: step(model)) for name, model in models.items()}
    rates = {name: 1 / seconds for name, seconds in race(rivals, "cuda").items()}
    return {"way": "graph", "tokens a second": rates, "error": error}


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


ON_CPU = {f.__name__: f for f in (quality, head_quality, cpu_decoding, converting)}
ON_GPU = {f.__name__: f for f in (gpu_decoding, gpu_fused_norms)}


@torch.no_grad()
def main(path, *names):
    report = {"machine": describe_machine("cuda" if ON_GPU.keys() & names else "cpu")}
    for name in names or ON_CPU:
        report[name] = []
        for row in (ON_CPU | ON_GPU)[name]():
            report[name].append(row)
            print(row, flush=True)
            Path(path).write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
