"""Takes a tiny model of each GGUF architecture through llama.cpp's converter, and back through us.

Usage: python tests/stress/gguf_architectures.py LLAMA_CPP_CHECKOUT [CASE ...]

The reference is the model that went in, so this also checks the config that transformers and we
make from the file. A float32 file must give its logits, and a Q8_0 file must come close.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import architectures
import torch
import transformers
from architectures import Auto, error, logits

import anygemm.torch as agt
from anygemm.torch.projections import chosen

TYPES = ("ALL_F32", "MOSTLY_Q8_0")
THETA = {"rope_type": "default", "rope_theta": 777.0}
SCALED = THETA | {"factor": 8.0, "original_max_position_embeddings": 8192}
LONG = {"short_factor": [1.0, 1.5, 2.0] * 4, "long_factor": [3.0] * 12, "rope_type": "longrope"}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 4}
HEADS = {"num_attention_heads": 4, "rope_parameters": THETA}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
HYBRID |= {"linear_num_value_heads": 4, "rope_parameters": THETA | {"mrope_section": [2, 1, 1]}}
CASES = {
    "gemma2": GEMMA | {"rope_parameters": THETA | {"rope_theta": 1e4}},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "rope_parameters": {
            "sliding_attention": THETA | {"rope_theta": 1e4},
            "full_attention": THETA | {"rope_type": "linear", "factor": 8.0},
        },
    },
    "gemma3_text:global": GEMMA
    | {"sliding_window_pattern": 1, "layer_types": ["full_attention"] * 2},
    "gpt2": {"n_positions": 40, "n_ctx": 40, "n_inner": None},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_ff_dim": 128},
    "llama": HEADS,
    "llama:3": HEADS
    | {
        "max_position_embeddings": 65536,
        "rope_parameters": SCALED
        | {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1, "high_freq_factor": 4},
    },
    "llama:factors": {
        "rope_parameters": SCALED
        | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
        | {"original_max_position_embeddings": 16},
    },
    "mamba": {"hidden_size": 64, "time_step_rank": 32},
    "minimax_m2": HEADS | {"rotary_dim": 16},
    "mistral": HEADS,
    "nemotron": {"rope_parameters": THETA | {"partial_rotary_factor": 0.25}},
    "phi3": {"rope_parameters": THETA, "sliding_window": 4},
    "phi3:long": {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 64,
        "rope_parameters": THETA | LONG | {"partial_rotary_factor": 0.75},
    },
    "qwen2": HEADS,
    "qwen2:yarn": {
        "max_position_embeddings": 65536,
        "rope_parameters": SCALED | {"rope_type": "yarn"},
    },
    "qwen2_moe": HEADS,
    "qwen3": HEADS,
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_moe": HEADS | {"norm_topk_prob": True},
    "stablelm": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5, "rope_theta": 1e4}},
    "starcoder2": HEADS,
}
# It runs apart, since the converter brings its own gguf package. The models have no tokenizers.
CONVERT = """
import sys, traceback
from pathlib import Path
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import conversion, gguf

def set_vocab(self):
    self.gguf_writer.add_token_list([str(i) for i in range(self.hparams["vocab_size"])])
    self.gguf_writer.add_pad_token_id(1)

for folder in sorted(Path(sys.argv[2]).iterdir()):
    try:
        config = conversion.ModelBase.load_hparams(folder, False)
        kind = conversion.get_model_class(config["architectures"][0])
        kind.set_vocab, kind.no_mtp = set_vocab, kind.supports_mtp_export
        kind._SHARED_INPUT_MERGES = ()  # transformers has no names for Qwen3.5's merged tensors.
        for name in sys.argv[3:]:
            kind(folder, gguf.LlamaFileType[name], folder / f"{name}.gguf", eager=True).write()
    except Exception:
        traceback.print_exc(-1)
"""


def tiny_model(case):
    usual = transformers.AutoConfig.for_model(case.partition(":")[0])
    config = type(usual).from_dict(architectures.shrunk(usual.to_dict(), 2, ()) | CASES[case])
    torch.manual_seed(0)
    model = Auto.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def outcome(plain, folder):
    try:
        exact, packed = (agt.from_pretrained(folder / f"{x}.gguf") for x in TYPES)
        rounded = agt.from_pretrained(folder / f"{TYPES[0]}.gguf", "int8_row")
        packed.save_pretrained(folder / "saved")
        back = agt.from_pretrained(folder / "saved")
    except Exception as refusal:
        return f"WRONG: {refusal!r:.300}"
    misses = [error(logits(x), logits(plain)) for x in (exact, packed, rounded)]
    is_right = misses[0] < 1e-5 and max(misses) < 0.1 and torch.equal(logits(back), logits(packed))
    verdict = "right" if is_right else "WRONG"
    return f"{verdict}: errors {[f'{x:.1g}' for x in misses]}, dense {list(chosen(packed, ()))}"


def main(checkout, *cases):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        models, found = {case: tiny_model(case) for case in cases or CASES}, []
        for case, model in models.items():
            model.save_pretrained(Path(name, case))
            words = {"model": {"vocab": [""] * model.config.vocab_size}, "added_tokens": []}
            Path(name, case, "tokenizer.json").write_text(json.dumps(words))
        subprocess.run([sys.executable, "-c", CONVERT, checkout, name, *TYPES], check=True)
        for case, model in models.items():
            found.append(outcome(model, Path(name, case)))
            print(case, found[-1], flush=True)
    sys.exit(any(x.startswith("WRONG") for x in found))


if __name__ == "__main__":
    main(*sys.argv[1:])
