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

    @property
    def mma_tiles(self) -> int:
        """The number of m64 tiles that each consumer has."""
        return self.block_n // (self.consumers * MMA_M)

    @property
    def threads(self) -> int:
        """A lone block's producer is a whole warpgroup, so that it can give up its registers."""
        return self.consumers * WARPGROUP + (WARPGROUP if self.blocks_per_sm == 1 else 32)
