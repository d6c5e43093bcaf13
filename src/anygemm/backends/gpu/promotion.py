"""Promotion: scales that do not fold into 16-bit operands multiply a partial accumulator."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from anygemm.common.blocks import BlockEntries
from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scaling import ScaleMode, constant_run
from anygemm.common.scheduler import Dequants, Tile
from anygemm.formats import MAX_EXTENT
from anygemm.lang import COLUMNS, ROWS, Index, LaneLayout, Value, constant, f32, lane, vector
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import PackedKind

ONCE = MAX_EXTENT
"""The interval of scales that hold for all of K."""


def interval(kind: ProblemKind, dequants: Dequants) -> int | None:
    """Gives how far along K the promoted scales stay the same, or None if there are none."""
    pairs = zip((kind.a, kind.b), dequants, strict=True)
    promoted = [x for x, dequant in pairs if dequant and dequant.mode is ScaleMode.ACCUMULATOR]
    runs = [constant_run(x) for x in promoted if isinstance(x, PackedKind)]
    return math.gcd(*runs) if runs else None


def slot_scales(
    factor: Loader,
    layout: LaneLayout,
    axis: int,
    first: Index,
    k: Index,
    is_aligned: bool = True,
    decode: Callable[[BlockEntries], Value] = BlockEntries.scales,
) -> Value:
    """Gives an operand's scale for each slot of an accumulator, whose `axis` counts its rows.

    `is_aligned` says that `first` is a multiple of the fragment's side.
    """
    if not isinstance(factor, PackedLoader) or not factor.promotes:
        return constant(1, f32)
    format = factor.matrix.format
    sharing = format.block_length if factor.transposed else format.block_rows
    if sharing == MAX_EXTENT or (is_aligned and sharing % layout.shape[axis] == 0):
        return decode(factor.block(first, k))
    mine = layout.origin(lane())[axis]
    offsets = [layout.offset(slot)[axis] for slot in range(layout.slot_count)]
    last = layout.origin(layout.lane_count - 1)[axis] + max(offset % PANEL for offset in offsets)
    by_panels = is_aligned and sharing == 1 and not factor.transposed

    @cache
    def scale(offset: int) -> Value:
        if by_panels and last < PANEL <= layout.shape[axis]:
            panel = first + offset // PANEL * PANEL
            return decode(factor.block_in_panel(panel, mine + offset % PANEL, k))
        return decode(factor.block(first + mine + offset, k))

    return vector([scale(offset) for offset in offsets])


def offset_operand(tile: Tile) -> Loader | None:
    """Gives the operand, if any, whose offsets multiply the other one's sums over each block."""
    promoted = (x for x in (tile.a, tile.b) if isinstance(x, PackedLoader) and x.promotes)
    return next((x for x in promoted if x.matrix.format.offset), None)


def of_both(
    tile: Tile,
    layout: LaneLayout,
    row: Index,
    column: Index,
    k: Index,
    *,
    offsets: Loader | None = None,
) -> Value:
    """Gives A's scales times B's, for an accumulator with A along its rows and B across.

    The operand that `offsets` names gives its offsets instead.
    """
    a, b = (BlockEntries.offsets if x is offsets else BlockEntries.scales for x in (tile.a, tile.b))
    of_a = slot_scales(tile.a, layout, ROWS, row, k, not tile.is_grouped, a)
    return of_a * slot_scales(tile.b, layout, COLUMNS, column, k, decode=b)
