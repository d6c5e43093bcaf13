"""The configuration that Hopper's kernels, their pipeline and their epilogue share."""

from __future__ import annotations

from typing import NamedTuple

from anygemm.backends.nvidia.ptx.wgmma import MMA_M, WARPGROUP


class Config(NamedTuple):
    block_m: int
    """Rows of activations, which are the N of `wgmma`."""
    block_n: int
    """Rows of weights, which are the M of `wgmma`, 64 to an instruction."""
    block_k: int
    consumers: int = 2
    """The number of consumer warpgroups, which divide `block_n` among them."""
    stages: int = 0
    cluster_k: int = 1
    """The number of blocks in a cluster, which divide one tile's K among them."""
    tma_store_m: int = 0
    """The rows of one epilogue subtile if D is stored by TMA, and otherwise 0."""
    blocks_per_sm: int = 1
    ping_pong: bool = False
    """Whether the consumers take turns to issue MMAs, so that they never rescale together."""
    halves: int = 1
    """In a gated product this is 2: one consumer has the gate's weights, and the other has up's."""
    gathers: bool = False
    """Whether all the producer's threads gather the rows of x by `cp.async`, in place of TMA."""
    row_step: int = 0
    """If this is not 0, a tile's MMAs are only as tall as its rows, rounded up to this."""

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of D's tile."""
        return self.block_m, self.block_n // self.halves

    @property
    def producer_threads(self) -> int:
        """A lone block's producer is a whole warpgroup, so that it can give up its registers."""
        return WARPGROUP if self.blocks_per_sm == 1 else 32

    @property
    def mma_tiles(self) -> int:
        """The number of m64 tiles that each consumer has."""
        return self.block_n // (self.consumers * MMA_M)

    @property
    def threads(self) -> int:
        return self.consumers * WARPGROUP + self.producer_threads
