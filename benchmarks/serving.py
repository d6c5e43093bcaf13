"""Tokens a second in vLLM, with the plug-in and with vLLM's own choice of kernels.

Usage: python benchmarks/serving.py OUT.json [MODEL ...]

It needs a GPU, and room for one model's random weights in the temporary folder.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import GPT_OSS_20B, LLAMA_8B, QWEN3_30B
from transformers import AutoConfig, AutoModelForCausalLM

import anygemm as ag
from anygemm.arrays import NUMPY, to_torch
from anygemm.checkpoints import compressed_tensors
from anygemm.tensor import in_library

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}

MODELS = {
    "llama-mxfp4": (LLAMA_8B, "mxfp4"),
    "llama-int4": (LLAMA_8B, "int4"),
    "gpt-oss": (GPT_OSS_20B, "mxfp4"),
    "qwen3-mxfp4": (QWEN3_30B, "mxfp4"),
}
BATCHES, STEPS, PREFILL = (1, 16, 64), 128, 2000
ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 2048,
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": 4096,
    "kv_cache_memory_bytes": 4 << 30,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
    # vLLM's compiler needs the very PyTorch that it pins, but its CUDA graphs do not.
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": list(BATCHES),
    },
}


def write_checkpoint(folder, shape, format, device="cuda"):
    """The weights are random, since constant ones would flatter the large products."""
    config, tensors = AutoConfig.for_model(**shape), {}
    is_gpt_oss = config.model_type == "gpt_oss"
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, dtype=torch.bfloat16, device=device) * 0.02
        if is_gpt_oss and values.ndim == 3:
            tensor = ag.quantize(values.mT, format)
            tensors[f"{name}_blocks"] = tensor.packed().unflatten(-1, (-1, 16)).cpu()
            tensors[f"{name}_scales"] = tensor.scales().cpu()
        elif not is_gpt_oss and name.endswith(("_proj", "_proj.weight")):
            for key, matrix in linear_layers(name, values):
                parts = compressed_tensors.parts(
                    key, in_library(ag.quantize(matrix, format), NUMPY, "cpu")
                )
                tensors |= {part: to_torch(array.copy()) for part, array in parts}
        else:
            tensors[name] = values.cpu() + ("norm" in name)
    save_file(tensors, folder / "model.safetensors")
    quantized = [name.rpartition(".")[0] for name in tensors if name.endswith("weight_packed")]
    plain = [
        name.rpartition(".")[0] for name in tensors if name.endswith(("head.weight", "gate.weight"))
    ]
    scheme = (
        {"quant_method": "mxfp4"}
        if is_gpt_oss
        else compressed_tensors.config_for(ag.FORMATS[format], quantized, plain)
    )
    fields = {"architectures": [type(model).__name__], "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | fields))


def linear_layers(name, values):
    """Parts stacked experts into the matrices that their files have."""
    if values.ndim == 2:
        yield name, values
        return
    stem, _, last = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    for number, expert in enumerate(values):
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{stem}.{number}.{part}.weight", matrix


def measure(folder, quantization):
    from vllm import LLM, SamplingParams

    start = time.perf_counter()
    llm = LLM(str(folder), quantization=quantization, **ENGINE)
    found = {"start-up seconds": time.perf_counter() - start}
    found["weight bytes"] = llm.collective_rpc(lambda x: x.model_runner.model_memory_usage)[0]

    def seconds(batch, length, steps):
        prompts = [{"prompt_token_ids": x} for x in torch.randint(100, (batch, length)).tolist()]
        sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        times = []
        for _ in range(4):
            start = time.perf_counter()
            llm.generate(prompts, sampling, use_tqdm=False)
            times.append(time.perf_counter() - start)
        return min(times)

    for batch in BATCHES:
        found[f"batch {batch}"] = (
            batch * STEPS / (seconds(batch, 16, STEPS + 1) - seconds(batch, 16, 1))
        )
    found["prefill"] = 2 * PREFILL / seconds(2, PREFILL, 1)
    return found


def apart(function, *arguments):
    """Gives each engine a process of its own, and so the whole GPU."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(out, *names):
    results = {}
    for name in names or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            apart(write_checkpoint, Path(folder), *MODELS[name])
            results[name] = {x or "vllm": apart(measure, folder, x) for x in (None, "anygemm")}
        ours, theirs = results[name]["anygemm"], results[name]["vllm"]
        print(name, {key: round(ours[key] / theirs[key], 2) for key in ours})
        Path(out).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
