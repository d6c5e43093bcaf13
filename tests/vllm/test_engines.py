"""Each checkpoint gives, in real vLLM, the log-probabilities of its dequantized weights."""

import pytest
import tiny_models
from engines import check, check_all_packed, engine

FLOATS = "nvfp4", "mxfp4", "mxfp6", "fp8_block"
CHECKPOINTS = {
    "compressed-tensors": [("compressed-tensors", x) for x in FLOATS],
    "ours": [("ours", x) for x in (*FLOATS, "int4_zp")],
    "fp8": [("fp8", None)],
    "gptq": [("gptq", "in order")],
    "act-order": [("gptq", "act-order")],
    "awq": [("awq", None)],
    "mxfp4": [("mxfp4", None)],
}


@pytest.mark.parametrize(
    ("kind", "checkpoint"),
    [("llama", "compressed-tensors"), ("qwen3_moe", "compressed-tensors"), ("gpt_oss", "ours")],
)
def test_one_rank(kind, checkpoint, tmp_path):
    reference = tiny_models.save(tmp_path, kind, CHECKPOINTS[checkpoint])
    with engine(tmp_path) as llm:
        check(llm, reference)
        check_all_packed(llm)
