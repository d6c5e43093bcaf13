"""`anygemm inspect --text`: how a quantized model and its original predict the same text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import track
from transformers import AutoTokenizer

from anygemm.cli.output import console
from anygemm.torch import from_pretrained

ROWS_AT_ONCE = 32
"""The number of tokens whose probabilities are held in float64 at a time."""


class Comparison(NamedTuple):
    tokens: int
    """The number that were predicted, which leaves out the first of each window."""
    window: int
    perplexity: float
    original_perplexity: float
    kl_divergence: float
    """The mean of KL(original || quantized) over those tokens, in nats."""
    agreement: float
    """The share of them for which both models rank the same token first."""


def compare(
    quantized: Path, original: Path, text: str, window: int, device: str, dtype: str
) -> Comparison:
    """Runs both models over the text, one window at a time, with no context between windows."""
    tokenizer = _tokenizer(original, quantized)
    models = [_language_model(path, device, dtype) for path in (quantized, original)]
    configs = (model.config.get_text_config() for model in models)
    window = min(window, *(getattr(x, "max_position_embeddings", 0) or window for x in configs))
    windows = _windows(tokenizer, text, window)
    known = min(model.get_input_embeddings().num_embeddings for model in models)
    if (highest := max(map(max, windows))) >= known:
        raise ValueError(f"the tokenizer gave token {highest}, but a model has only {known}")

    totals = torch.zeros(4, dtype=torch.float64)
    with torch.no_grad():
        for tokens in track(windows, "Predicting the text", console=console, transient=True):
            totals += _sums(models, torch.tensor(tokens, device=models[0].device)).cpu()
    count = sum(len(tokens) - 1 for tokens in windows)
    means = totals / count
    return Comparison(count, window, *means[:2].exp().tolist(), *means[2:].tolist())


def _sums(models: list[Any], tokens: torch.Tensor) -> torch.Tensor:
    """Sums over a window each model's loss, their KL divergence and their agreement."""
    logits = [model(tokens[None], use_cache=False).logits[0, :-1] for model in models]
    if logits[0].shape != logits[1].shape:
        sizes = " and ".join(str(x.shape[-1]) for x in logits)
        raise ValueError(f"the models have vocabularies of {sizes} tokens; is that its original?")
    sums = torch.zeros(4, dtype=torch.float64, device=tokens.device)
    pieces = (x.split(ROWS_AT_ONCE) for x in (*logits, tokens[1:, None]))
    for *pair, following in zip(*pieces, strict=True):
        kept, exact = (x.double().log_softmax(-1) for x in pair)
        losses = [-x.gather(-1, following).sum() for x in (kept, exact)]
        divergence = (exact.exp() * (exact - kept)).where(exact != -math.inf, 0).sum()
        sums += torch.stack([*losses, divergence, (kept.argmax(-1) == exact.argmax(-1)).sum()])
    return sums


def _windows(tokenizer: Any, text: str, window: int) -> list[list[int]]:
    """Cuts up the text. Each window starts with BOS if the tokenizer starts texts with it."""
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    step = window - len(start)
    windows = (start + tokens[at : at + step] for at in range(0, len(tokens), step))
    if not (found := [some for some in windows if len(some) > 1]):
        raise ValueError("--text is too short: it leaves no token to predict")
    return found


def _tokenizer(original: Path, quantized: Path) -> Any:
    for path in (original, quantized):
        if path.suffix == ".gguf":
            return AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
        # With none of these files, transformers would make up a tokenizer that knows no words.
        if any(any(path.glob(names)) for names in ("tokenizer*", "vocab.*", "*.model")):
            return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    raise ValueError(f"--text needs a tokenizer, and neither {original} nor {quantized} has one")


def _language_model(path: Path, device: str, dtype: str) -> Any:
    model = from_pretrained(path, device=device, dtype=dtype)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"--text needs a causal language model, not {type(model).__name__}")
    return model
