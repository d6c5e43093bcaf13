"""The frame that the fast quantizers share: their launches, loads and amax.

Work is dealt out in chunks of a panel by `find_chunk`, and `common.header` updates the header.
Values stay bfloat16, in pairs of one word each. A run is eight pairs: 16 columns of a row.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from typing import NamedTuple

from anygemm.backends.gpu.chip import Gpu
from anygemm.common.convert import ConversionKind
from anygemm.common.dense import DenseMatrix
from anygemm.lang.layouts import COLUMNS
from anygemm.lang.threads import from_lane, lane
from anygemm.lang.trace import Kernel
from anygemm.lang.types import f32, u16, u32
from anygemm.lang.values import Value, ceil_div, maximum, vector
from anygemm.problem.operand import Arguments
from anygemm.runtime.plan import KernelKey, Launch

RUN = 16
MAGNITUDES = 0x7FFF7FFF


class Request(NamedTuple):
    """One call to quantize, from which each quantizer makes its launches."""

    gpu: Gpu
    conversion: ConversionKind
    rule: str | None
    panels: int
    arguments: Arguments

    def chunks(self, block_k: int) -> int:
        return self.panels * ceil_div(self.arguments["columns"], block_k)

    def launch(
        self, body: Callable[..., Kernel], count: int, *settings: Hashable, per_block: int = 1
    ) -> Launch:
        """Launches `count` units of work. The kernel may read that number as an argument."""
        key = KernelKey(body, (self.gpu, self.conversion, *settings))
        return Launch(key, ceil_div(count, per_block), self.arguments | {"count": count})


def load_run(source: DenseMatrix, row: Value, column: Value) -> Value:
    return vector([source.load(row, column + at, 8, COLUMNS).view(u32) for at in (0, 8)])


def as_floats(pairs: Value) -> Value:
    return vector([half for pair in pairs for half in (pair << 16, pair & 0xFFFF0000)]).view(f32)


def amax_of_halves(pairs: Iterable[Value]) -> Value:
    """Gives the amax of the low halves and of the high. As integers, NaN is above infinity."""
    return reduce(maximum, ((pair & MAGNITUDES).view(u16) for pair in pairs))


def amax_of(pairs: Value) -> Value:
    """Gives the amax of both halves, as a float32's bits."""
    return maximum(*as_floats(amax_of_halves(pairs).view(u32)).view(u32))


def max_over_lanes(x: Value, step: int, count: int) -> Value:
    """Gives the maximum over every `step`th lane, among each `count` neighbouring lanes."""
    while step < count:
        x, step = maximum(x, from_lane(x, lane() ^ step)), 2 * step
    return x
