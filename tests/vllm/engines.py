"""Starts real vLLM on the CPU, and compares it with transformers."""

import os
from contextlib import contextmanager

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

# vLLM would start another Python to look at each architecture, which takes ten seconds.
registry._run_in_subprocess = lambda function: function()

long = pytest.mark.skipif(not os.environ.get("ANYGEMM_LONG"), reason="set ANYGEMM_LONG=1")

ENGINE = {
    "quantization": "anygemm",
    "worker_extension_cls": "cpu_worker.Probes",
    "max_model_len": 24,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 24,
    "kv_cache_memory_bytes": 2**26,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
PROMPTS = [list(range(3, 40, 2)), [7, 5, 90]]


@contextmanager
def engine(folder, options=None, **changes):
    """`options` are the plug-in's, and `changes` are vLLM's."""
    tiny = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
    tiny |= {"max_logprobs": -1, "additional_config": {"anygemm": options or {}}}
    llm = None
    try:
        llm = LLM(str(folder), **ENGINE | tiny | changes)
        yield llm
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        torch._dynamo.reset()


def check(llm, reference, tolerance=2e-4, **request):
    """Compares every token's log-probability at each step, and sees that nothing is compiled."""
    before = llm.collective_rpc("kernels_compiled")
    sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True)
    prompts = [{"prompt_token_ids": x} for x in PROMPTS]
    results = llm.generate(prompts, sampling, **request)
    assert llm.collective_rpc("kernels_compiled") == before
    for prompt, result in zip(PROMPTS, results, strict=True):
        (answer,) = result.outputs
        with torch.no_grad():
            logits = reference(torch.tensor([[*prompt, *answer.token_ids[:-1]]])).logits
        expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
        found = [[step[token].logprob for token in sorted(step)] for step in answer.logprobs]
        torch.testing.assert_close(torch.tensor(found), expected, atol=tolerance, rtol=0)


def check_all_packed(llm, but=()):
    """Only embeddings, routers and the layers in `but` may be dense. Gives the packed weights."""
    for dense, packed in llm.collective_rpc("matrices"):
        allowed = ("embed", "lm_head", "router", ".gate.", *but)
        assert packed and [name for name in dense if not any(x in name for x in allowed)] == []
    return packed
