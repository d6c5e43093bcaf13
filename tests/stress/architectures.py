"""Takes a tiny model of every causal-LM architecture through each way in and out of anygemm.

Usage: python tests/stress/architectures.py [--head] [FORMAT] [MODEL_TYPE ...]

Each way must give the logits of the dequantized weights, or refuse. The reference is the plain
model, whose own weights are rounded here, so it shares nothing with the loader.
"""

import copy
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from typer.testing import CliRunner

import anygemm as ag
import anygemm.torch as agt
from anygemm.cli import app
from anygemm.transformers import AnygemmConfig

Auto = transformers.AutoModelForCausalLM
TOKENS = torch.arange(3, 19)[None]
MOST_PARAMETERS = 20_000_000
SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size embedding_dim",
    128: "vocab_size intermediate_size ffn_dim d_ff n_inner ffn_hidden_size decoder_ffn_dim dff "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size vocab_size_per_layer_input "
    "mlp_intermediate_size d_inner",
    96: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size expert_intermediate_size moe_shared_expert_intermediate_size",
    32: "head_dim kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input kv_channels "
    "linear_key_head_dim linear_value_head_dim index_head_dim o_lora_rank global_head_dim "
    "mamba_d_head mamba_head_dim d_kv d_head",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k index_n_heads "
    "linear_num_key_heads linear_num_value_heads o_groups top_k_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
DEPTHS = re.compile(r"num_hidden_layers|n_layers?|(num|decoder|encoder)_layers|depth")
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
"""Some configs leave these unset, and then cannot run."""
CHANGES = {
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"qk_head_dim": 32, "head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(fields, depth, kept):
    """`kept` fields are left out, so that the config works them out from the rest."""
    deepest = next((x for name, x in fields.items() if DEPTHS.fullmatch(name) and x), None)
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value, depth, kept)
        elif name in kept:
            continue
        elif DEPTHS.fullmatch(name) and isinstance(value, int):
            small[name] = min(depth, value)
        elif name in SIZE_OF and (type(value) is int or (value is None and name in NEEDED)):
            small[name] = SIZE_OF[name]
        elif name.endswith("token_id") and isinstance(value, int | list):
            small[name] = 1
        elif isinstance(value, list) and len(value) == deepest:
            small[name] = value[:depth]
        else:
            small[name] = value
    return small


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits.float()


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def tiny_model(kind, folder):
    """It is saved there. None if no way of shrinking gives one that transformers itself reloads."""
    for depth, kept in ((2, ()), (4, ()), (2, ("head_dim", "qk_head_dim")), (6, ())):
        try:
            usual = transformers.AutoConfig.for_model(kind)
            config = type(usual).from_dict(
                shrunk(usual.to_dict(), depth, kept) | CHANGES.get(kind, {})
            )
            with torch.device("meta"):
                if Auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = Auto.from_config(config, dtype=torch.float32).eval()
            for name, parameter in model.named_parameters():
                if parameter.ndim > 1 or name.endswith("bias"):
                    parameter.data.normal_(0, 0.1)
            model.save_pretrained(folder)
            reloaded = Auto.from_pretrained(folder)
            if error(logits(reloaded), logits(model)) < 1e-5:
                return reloaded
        except Exception:
            continue
    return None


def rounded_like(ours, plain, format):
    """A copy of the plain model, rounded wherever ours is packed."""
    plain, done = copy.deepcopy(plain), set()
    for name, module in ours.named_modules():
        if not isinstance(module, agt.Linear | agt.Embedding):
            continue
        if module.weight.ndim == 2:
            old = plain.get_submodule(name)
            if old.weight in done:  # It is tied to one that has been rounded.
                continue
            done.add(old.weight)
            is_n_by_k = isinstance(old, torch.nn.Linear | torch.nn.Embedding)
            weight = old.weight.data if is_n_by_k else old.weight.data.T
        else:
            parent, _, piece = name.rpartition(".")
            old = plain.get_submodule(parent)
            whole = getattr(old, piece if hasattr(old, piece) else "gate_up_proj").data
            whole = whole.mT if getattr(old, "is_transposed", True) else whole
            weight = whole if hasattr(old, piece) else whole.chunk(2, 1)[piece == "up_proj"]
        rounded = ag.quantize(weight, format).dequantize()
        if format in ("nvfp4", "fp8", "fp8_block"):  # neighbours may share a scale
            rounded = module.weight.dequantize()
            assert error(rounded, weight) < 0.15
        weight.copy_(rounded)
    return plain


def outcomes(kind, format="fp8_row", head=None):
    """For each way: "right", "refused: ..." or "WRONG: ...". None if the model does not shrink."""
    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), {}
        if (plain := tiny_model(kind, folder / "plain")) is None:
            return None

        references = {}

        def attempt(way, load, like=None, dtype=torch.float32):
            """`like` names the way whose layers this one must have, if they are not ours."""
            try:
                model = load()
                references[way] = references[like] if like else rounded_like(model, plain, format)
                assert like or any(isinstance(x, agt.Linear) for x in model.modules())
                result = logits(model)
            except Exception as refusal:
                # Ours must say what is wrong. What transformers raises is its own affair.
                is_clear = isinstance(refusal, ValueError) or way.endswith("transformers")
                found[way] = f"{'refused' if is_clear else 'WRONG'}: {refusal!r:.200}"
                return None
            reference = references[way]
            if dtype != torch.float32:
                reference.save_pretrained(folder / "rounded")
                reference = Auto.from_pretrained(folder / "rounded", dtype=dtype)
            miss = error(result, logits(reference))
            is_right = miss < (1e-3 if dtype == torch.float32 else 0.05)
            found[way] = "right" if is_right else f"WRONG: error {miss:.2g}"
            return model

        def by_command():
            arguments = ["quantize", folder / "plain", folder / "out", "--format", format]
            arguments += ["--head", head] * bool(head)
            CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
            return agt.from_pretrained(folder / "out")

        def reloaded(model):
            model.save_pretrained(folder / "saved")
            return Auto.from_pretrained(folder / "saved")

        config = AnygemmConfig(format, head=head)
        if model := attempt(
            "on load", lambda: Auto.from_pretrained(folder / "plain", quantization_config=config)
        ):
            attempt("saved and reloaded", lambda: reloaded(model), "on load")
        if attempt(ours := "command, read by us", by_command):
            scheme = json.loads((folder / "out/config.json").read_text())["quantization_config"]
            way = "command, read by transformers"
            if "quant_method" in scheme:
                dtype = torch.float32 if format.startswith("fp8") else torch.bfloat16
                attempt(way, lambda: Auto.from_pretrained(folder / "out", dtype=dtype), ours, dtype)
            else:
                found[way] = "refused: our own layout"
        return found


def main(format="fp8_row", *kinds, has_head=False):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts, models = Counter(), 0
    for kind in kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        found = outcomes(kind, format, format if has_head else None)
        models += found is not None
        print(kind, found and {k: x for k, x in found.items() if x != "right"}, flush=True)
        counts.update((way, x.partition(":")[0]) for way, x in (found or {}).items())
    print(f"{models} architectures shrink")
    for (way, outcome), count in sorted(counts.items()):
        print(f"{way}: {count} {outcome}")
    sys.exit(any(outcome == "WRONG" for _, outcome in counts))


if __name__ == "__main__":
    main(*(x for x in sys.argv[1:] if x != "--head"), has_head="--head" in sys.argv)
