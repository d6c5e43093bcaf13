"""Quantizes a small chat model as it loads, and lets it answer. Needs anygemm[transformers].

Usage: python examples/chat.py [PROMPT] [--format mxfp6] [--model NAME_OR_FOLDER] [--device cpu]
"""

import typer
from transformers import AutoTokenizer

from anygemm.torch import from_pretrained


def main(
    prompt: str = typer.Argument("What is the capital of France?"),
    format: str = "mxfp6",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "cpu",
    tokens: int = 60,
):
    quantized = from_pretrained(model, format, device=device)
    tokenizer = AutoTokenizer.from_pretrained(model)
    question = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(quantized.device)
    answer = quantized.generate(**question, max_new_tokens=tokens, do_sample=False)
    print(tokenizer.decode(answer[0, question["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    typer.run(main)
