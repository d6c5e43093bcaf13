"""The suite's layers of experts, and its joined and looked-up rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from anygemm import api, reference
from anygemm.arrays import view
from anygemm.concatenation import concatenate
from anygemm.conformance import data
from anygemm.conformance.cases import ACT_ORDER, CUSTOM_FORMATS, INTEGER_FORMATS, JOINED, Q4_K
from anygemm.conformance.data import Array, Generator, Guarded
from anygemm.conformance.trial import faults_of
from anygemm.dispatch import to_numpy
from anygemm.formats import FORMATS, Format, as_format, blocks, dtypes
from anygemm.formats.dtypes import as_dtype
from anygemm.layers import moe
from anygemm.reference import Expected


@dataclass(frozen=True)
class LayerCase:
    x: str
    weights: str | Format
    tokens: tuple[int, ...]
    experts: int = 5
    top_k: int = 2
    widths: tuple[int, int] = (136, 80)
    """H and I."""
    epilogue: str | None = "swiglu"
    biases: bool = False
    layouts: str = "rc"
    """The layouts of x and of the weights, as in `Case`."""
    is_pair: bool = False
    """Whether the gate's weights are apart from up's."""
    is_quick: bool = False

    def __str__(self) -> str:
        changed = (f.name for f in fields(self)[3:-1] if getattr(self, f.name) != f.default)
        words = [f"moe {self.x}*{self.weights} {self.tokens}"]
        return " ".join(words + [f"{name}={getattr(self, name)}" for name in changed])

    def faults(self, device: str, random: Generator) -> Iterator[str]:
        def make(kind: str | Format, layout: str, *shape: int) -> tuple[Any, Array, Array]:
            return data.operand(kind, shape, layout, False, random, device)

        (width, inner), count = self.widths, self.experts
        halves = 1 + (self.epilogue in reference.GATES)
        parts = [inner] * 2 if self.is_pair else [halves * inner]
        ups = [make(self.weights, self.layouts[1], count, width, n) for n in parts]
        down = make(self.weights, self.layouts[1], count, inner, width)
        up = tuple(x[0] for x in ups) if self.is_pair else ups[0][0]
        biases = [
            make(self.x, "r", count, n) if self.biases else (None,) * 3
            for n in (halves * inner, width)
        ]
        options = {"up_bias": biases[0][0], "down_bias": biases[1][0], "epilogue": self.epilogue}
        whole_up = tuple(np.concatenate([x[i] for x in ups], axis=-1) for i in (1, 2))
        for tokens in self.tokens:
            values = random.standard_normal((tokens, width)) / 8
            x = Guarded.place(values.astype(as_dtype(self.x, "x")), self.layouts[0], device)
            # Expert 1 gets no rows, some rows get no expert, and a token may name one twice.
            numbers = random.choice([-1, 0, 0, *range(2, count)], (tokens, self.top_k))
            experts = Guarded.place(numbers, "s", device)
            weights = make("float32", "r", tokens, self.top_k)
            result = moe(x.array, up, down[0], experts.array, weights[0], **options)
            expected = reference.layer(
                x.values,
                whole_up,
                down[1:],
                numbers,
                weights[1],
                biases[0][1],
                biases[1][1],
                self.epilogue,
            )
            yield from (f"{tokens} tokens: {y}" for y in faults_of(_on_host(result), expected))


@dataclass(frozen=True)
class RowsCase:
    """Parts of these heights are concatenated. Then some rows are taken, and all are multiplied."""

    format: Format
    heights: tuple[int, ...] = (32, 7, 19)
    is_quick: bool = False

    def __str__(self) -> str:
        return f"rows {self.format} {self.heights}"

    def faults(self, device: str, random: Generator) -> Iterator[str]:
        k = 288
        planes = [data.block_values((n, k), self.format, False, random) for n in self.heights]
        planes = [x._replace(permutation=planes[0].permutation) for x in planes]
        tensors, values = zip(
            *(data.quantized(x, self.format, device) for x in planes), strict=True
        )
        joined, whole = concatenate(tensors), np.concatenate(values)
        rows = random.integers(-len(whole), len(whole), (3, 40))
        for dtype in (dtypes.float64, dtypes.bfloat16):
            taken = joined.take(Guarded.place(rows, "s", device).array, dtype)
            yield from faults_of(_on_host(taken), Expected(whole[rows], np.zeros(())))
        sizes = np.concatenate([blocks.magnitudes(x, self.format) for x in planes])
        x, a, _ = data.operand("bfloat16", (3, k), "r", False, random, device)
        expected = reference.product(a, whole.T, magnitudes=(a, sizes.T))
        yield from faults_of(_on_host(api.gemm(x, joined.T, out_dtype="float32")), expected)


def layers() -> Iterator[LayerCase | RowsCase]:
    yield LayerCase("bfloat16", "mxfp4", (1, 45), biases=True, is_quick=True)
    yield LayerCase("bfloat16", "mxfp4", (0, 2, 7, 130, 700), top_k=3, widths=(200, 144))
    yield LayerCase("bfloat16", "mxfp4", (3, 90), experts=300, top_k=10, widths=(64, 32))
    yield LayerCase("bfloat16", "bfloat16", (1, 3, 70), top_k=4)
    for format in (*FORMATS.values(), Q4_K, ACT_ORDER):
        yield LayerCase("bfloat16", format, (1, 70), top_k=3)
    yield LayerCase("bfloat16", "fp8_block", (1, 5, 70), widths=(264, 128))
    yield LayerCase("float16", "nvfp4", (1, 3, 150), epilogue="geglu", biases=True, is_pair=True)
    yield LayerCase("float16", "float16", (3, 150), layouts="sr", biases=True, is_pair=True)
    yield LayerCase("float32", "mxfp6", (1, 70), epilogue="relu", layouts="nc")
    yield LayerCase("float64", "float64", (20,), epilogue=None, biases=True, layouts="cr")
    yield LayerCase(
        "bfloat16", "mxfp4", (1, 20), widths=(70, 35), epilogue="geglu_tanh", biases=True
    )
    yield LayerCase("bfloat16", "mxfp4", (20,), layouts="mr")
    for known in (*FORMATS.values(), *CUSTOM_FORMATS, JOINED, *INTEGER_FORMATS):
        yield RowsCase(known, is_quick=known.name == "nvfp4")
    yield RowsCase(as_format("fp8_block"), (256, 192, 5))


def _on_host(result: Any) -> Array:
    return to_numpy(view(result, "result"))
