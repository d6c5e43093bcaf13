"""Scales that do not fold into 16-bit operands multiply the sums instead, a run of K at a time."""

from __future__ import annotations

import math
from functools import cache

from anygemm.common.loaders import Loader, PackedLoader
from anygemm.common.scaling import constant_run
from anygemm.common.scheduler import Dequants, Tile
from anygemm.formats import MAX_EXTENT
from anygemm.lang import COLUMNS, ROWS, Index, LaneLayout, Value, constant, f32, lane, vector
from anygemm.problem.gemm import ProblemKind
from anygemm.problem.layout import PANEL
from anygemm.problem.operand import PackedKind

ONCE = MAX_EXTENT
"""The interval of scales that hold for all of K."""


def interval(kind: ProblemKind, dequants: Dequants) -> int | None:
    """How far along K the unfolded scales stay the same; None if there are none."""
    pairs = zip((kind.a, kind.b), dequants, strict=True)
    runs = [
        constant_run(x) for x, how in pairs if isinstance(x, PackedKind) and how and not how.folds
    ]
    return math.gcd(*runs) if runs else None


def slot_scales(
    factor: Loader, layout: LaneLayout, axis: int, first: Index, k: Index, is_aligned: bool = True
) -> Value:
    """An operand's scale for each slot of a fragment of sums, whose `axis` counts its rows.

    `is_aligned` says that `first` is a multiple of the fragment's side.
    """
    if not isinstance(factor, PackedLoader) or not factor.promotes:
        return constant(1, f32)
    format = factor.matrix.format
    sharing = format.block_length if factor.transposed else format.block_rows
    if sharing == MAX_EXTENT or (is_aligned and sharing % layout.shape[axis] == 0):
        return factor.scale(first, k)
    mine, offsets = (
        layout.origin(lane())[axis],
        [layout.offset(slot)[axis] for slot in range(layout.slot_count)],
    )
    last = layout.origin(layout.lane_count - 1)[axis] + max(offset % PANEL for offset in offsets)
    by_panels = (
        is_aligned and sharing == 1 and not factor.transposed and last < PANEL <= layout.shape[axis]
    )

    @cache
    def scale(offset: int) -> Value:
        if by_panels:
            return factor.scale_in_panel(first + offset // PANEL * PANEL, mine + offset % PANEL, k)
        return factor.scale(first + mine + offset, k)

    return vector([scale(offset) for offset in offsets])


def of_both(tile: Tile, layout: LaneLayout, row: Index, column: Index, k: Index) -> Value:
    """For a fragment whose rows are A's and whose columns are B's."""
    of_a = slot_scales(tile.a, layout, ROWS, row, k, is_aligned=not tile.is_grouped)
    return of_a * slot_scales(tile.b, layout, COLUMNS, column, k)
