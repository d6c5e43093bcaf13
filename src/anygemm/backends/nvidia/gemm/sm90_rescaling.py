"""Keeps a `wgmma` accumulator in units of the weights' current scale.

With scales s0, s1, s2 on blocks whose sums are p0, p1, p2, the one accumulator goes through

    ((p0 * s0 / s1 + p1) * s1 / s2 + p2) * s2

so it needs no partial accumulator beside it, and no weight is rounded. `dequant/scales.py` says
which part of a scale is the unit. Each ratio costs about three roundings, where the error bound
allows one for each of the block's terms.
"""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext

from anygemm.backends.nvidia.dequant.fragments import MMA_K
from anygemm.backends.nvidia.dequant.scales import TileScales
from anygemm.backends.nvidia.gemm.sm90_config import Config
from anygemm.backends.nvidia.ptx import tma, wgmma
from anygemm.backends.nvidia.ptx.sm80 import rcp_approx
from anygemm.backends.nvidia.ptx.wgmma import WARPGROUP
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scaling import Accumulator, ScaleMode
from anygemm.lang import Value, Variable, f32, vector, wave, when

_FIRST_BARRIER = 4
"""The epilogue has the named barriers below this one."""


class Units:
    """The unit of each of a lane's two rows of weights, in each MMA tile."""

    def __init__(self, acc: list[Accumulator], block_length: int, block_k: int) -> None:
        self._acc, self._units = acc, [Variable(1, f32.x(2)) for _ in acc]
        self._block_length = block_length
        self._spans_stages = block_length > block_k and block_length % block_k == 0
        self.steps = math.gcd(block_length, block_k) // MMA_K
        """A block may begin every so many MMAs."""

    @classmethod
    def of(cls, weights: Loader, acc: list[Accumulator], config: Config) -> Units | None:
        if isinstance(weights, PackedLoader) and weights.scale_mode is ScaleMode.RESCALED:
            return cls(acc, weights.matrix.format.block_length, config.block_k)
        return None

    @property
    def current(self) -> list[Value]:
        return [unit.value for unit in self._units]

    def change(self, scales: list[TileScales], step: int) -> list[Value]:
        """Takes the units of a packed tile's `step`th MMA, and gives the old ones over them."""
        ratios = []
        for unit, of_tile in zip(self._units, scales, strict=True):
            new = of_tile.units(step, unit.value)
            ratios.append(wgmma.fence_operand(unit.value * vector([rcp_approx(x) for x in new])))
            unit.value = new
        return ratios

    def if_new_block(self, k: Value) -> AbstractContextManager[None]:
        """Skips the stages that go on with a block. If a tile starts with one, its sums are 0."""
        return when(k % self._block_length == 0) if self._spans_stages else nullcontext()

    def rescale(self, factors: list[Value]) -> None:
        for acc, factor in zip(self._acc, factors, strict=True):
            by_slot = factor[[0, 0, 1, 1] * (acc.type.length // 4)]
            acc.value = wgmma.fence_operand(wgmma.fence_operand(acc.value) * by_slot)


class Turns:
    """Ping-pong for one tile: each consumer waits on a named barrier for the one before it.

    Left alone, consumers fall into step, and the tensor cores idle while all of them rescale.
    """

    def __init__(self, config: Config) -> None:
        self._count, self._me = config.consumers * config.ping_pong, wave() // 4
        if self._count:
            with when(self._me == self._count - 1):
                self.pass_on()

    def wait(self) -> None:
        if self._count:
            tma.named_barrier(_FIRST_BARRIER + self._me, 2 * WARPGROUP)

    def pass_on(self) -> None:
        if self._count:
            tma.named_barrier_arrive(_FIRST_BARRIER + (self._me + 1) % self._count, 2 * WARPGROUP)

    def finish(self) -> None:
        """Takes the turn that the last consumer passed on, so that no arrival is left over."""
        if self._count:
            with when(self._me == 0):
                self.wait()
