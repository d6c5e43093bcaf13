"""`anygemm demo`: shows each narrow format's size, error and speed."""

from __future__ import annotations

import math
import operator
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

import anygemm as ag
from anygemm import reference
from anygemm.arrays import view
from anygemm.bench import Rival, Workload, describe_machine, measure, race
from anygemm.checkpoints.folders import model_path
from anygemm.checkpoints.selection import is_weight
from anygemm.checkpoints.stored import Stored
from anygemm.cli.output import console, duration, print_results, print_table, size
from anygemm.dispatch import device_name, to_numpy

FORMATS = ("mxfp4", "nvfp4", "mxfp6", "mxfp8", "fp8_block", "int4")
MAX_WEIGHTS = 1 << 28


def demo(
    model: Annotated[
        str, Option(help="A Hugging Face model's name or folder, for real weights.")
    ] = "",
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, hip, ...")] = "cpu",
) -> None:
    """Run a strided float32 product, then each narrow format: size, error and speed-up."""
    device = device_name(device)
    layers = _real_layers(model) if model else _random_layers()
    console.print(describe_machine(device)["device"], end="\n\n")
    strided = Workload(960, 1024, 1024, layouts="cc", bias=True)
    print_results("Column-major A and B, and a C with strides (0, 1)", [measure(strided, device)])

    weights = [_on_device(layer, device) for layer in layers]
    random = np.random.default_rng(1)
    rows = [_on_device(random.standard_normal((1, w.shape[1]), np.float32), device) for w in layers]
    peer = "NumPy, float32" if device == "cpu" else "cuBLAS, bfloat16"
    held = {peer: [w.T for w in weights]}
    held |= {f: [ag.quantize(w, f).T for w in weights] for f in FORMATS}

    def one_row(name: str) -> Rival:
        multiply = operator.matmul if name == peer else ag.gemm
        return Rival(lambda _: [multiply(x, w) for x, w in zip(rows, held[name], strict=True)])

    times, count = race({name: one_row(name) for name in held}, device), sum(map(np.size, layers))
    table = []
    for name, tensors in held.items():
        total = sum(tensor.nbytes for tensor in tensors)
        errors = ("", "") if name == peer else _errors(rows, weights, tensors)
        speed = duration(times[name]), f"{times[peer] / times[name]:.2f}x"
        table.append((name, size(total), f"{8 * total / count:.2f}", *errors, *speed))
    title = f"One row through {len(layers)} layers of {model or 'random weights'}"
    header = ("weights", "size", "bits each", "weight SQNR", "product error", "time", "speed-up")
    print_table(title, header, table)
    console.print("Product error is against float64 on the same quantized weights.")


def _errors(
    rows: list[Any], weights: list[Any], tensors: list[ag.QuantizedTensor]
) -> tuple[str, str]:
    signal = noise = worst = 0.0
    for x, original, tensor in zip(rows, weights, tensors, strict=True):
        exact, kept = _wide(original).T, _wide(tensor.dequantize("float64"))
        signal, noise = signal + np.square(exact).sum(), noise + np.square(exact - kept).sum()
        expected = reference.product(_wide(x), kept)
        result = _wide(ag.gemm(x, tensor, out_dtype="float32"))
        if expected.misses(result.astype(np.float32)).any():
            raise AssertionError(f"a product with {tensor} is outside its bound")
        amax = np.abs(expected.value).max()
        worst = max(worst, np.abs(result - expected.value).max() / (amax or 1))
    return f"{10 * math.log10(signal / noise):.2f} dB" if noise else "exact", f"{worst:.0e}"


def _wide(array: Any) -> NDArray[np.float64]:
    return to_numpy(view(array, "array")).astype(np.float64)


def _on_device(values: NDArray[Any], device: str) -> Any:
    if device == "cpu":
        return values
    import torch

    return torch.from_numpy(values).to(device.replace("hip", "cuda"), torch.bfloat16)


def _random_layers() -> list[NDArray[np.float32]]:
    random = np.random.default_rng(0)
    return [random.standard_normal((4096, 4096), np.float32) for _ in range(6)]


def _real_layers(model: str) -> list[NDArray[np.float32]]:
    checkpoint, layers = ag.load(model_path(model)), list[NDArray[np.float32]]()
    for name, entry in checkpoint.entries.items():
        is_linear = isinstance(entry, Stored) and is_weight(entry) and len(entry.shape) == 2
        if is_linear and sum(map(np.size, layers)) < MAX_WEIGHTS:
            layers.append(checkpoint[name].astype(np.float32))
    if not layers:
        raise ValueError(f"{model} has no linear layers that are not quantized yet")
    return layers
