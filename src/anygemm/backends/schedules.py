"""Plans for many groups, whose tiles look themselves up in a schedule: see `common/groups.py`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from anygemm.backends.base import Backend
from anygemm.backends.workspace import MAX_WORKSPACE
from anygemm.common import groups
from anygemm.common.groups import Groups
from anygemm.formats.dtypes import DType
from anygemm.lang import round_up
from anygemm.problem.gemm import Grouping, Problem
from anygemm.problem.operand import Arguments, Given
from anygemm.runtime.plan import Launch, Plan

MAX_SCANNED = 32
"""Up to this many groups, a scan in each tile costs less than one more launch."""
FEW_ROWS, MAX_SCANNED_FOR_FEW = 64, 256
"""With so few rows, an SM has few tiles, and a longer scan is still the quicker."""


class Schedule(NamedTuple):
    """The tiles of one launch, and where their table lies."""

    block_m: int
    tiles: int
    base: str
    offset: int

    @property
    def end(self) -> int:
        return self.offset + int(self.tiles) * groups.ENTRY_BYTES

    def arguments(self, name: str) -> Arguments:
        fields = {"offset": self.offset, "block_m": self.block_m, "tiles": self.tiles}
        return {name: Given(self.base)} | {f"{name}_{field}": x for field, x in fields.items()}


def needs_one(problem: Problem) -> bool:
    most = MAX_SCANNED_FOR_FEW if problem.m <= FEW_ROWS else MAX_SCANNED
    return (
        problem.sizes is not None
        and problem.batch[0] > most
        and problem.grouping is Grouping.SCANNED
    )


def plans(backend: Backend, problem: Problem) -> Iterator[Plan]:
    """A plan whose workspace has no room for the table scans instead."""
    assert problem.sizes is not None
    settings = problem.sizes.dtype, groups.row_alignment(problem.a.kind)
    for plan in backend.solutions(replace(problem, grouping=Grouping.SCHEDULED)):
        launches, (schedule,) = placed(
            plan.launches, "workspace", round_up(plan.workspace, groups.ENTRY_BYTES)
        )
        arguments = problem.arguments() | schedule.arguments("schedule")
        first = backend.blocks(1, 1, schedule_tiles, settings, arguments)
        if schedule.end <= MAX_WORKSPACE:
            yield replace(plan, launches=(first, *launches), workspace=schedule.end)
        else:
            yield next(x for x in backend.solutions(problem) if x.name == plan.name)


def placed(
    launches: Iterable[Launch], base: str, offset: int
) -> tuple[list[Launch], list[Schedule]]:
    """Gives each launch that lacks its schedule one, from that offset on. Like tiles share one."""
    found: dict[tuple[int, int], Schedule] = {}
    result = []
    for launch in launches:
        is_scheduled = launch.arguments.get("grouping") is Grouping.SCHEDULED
        if is_scheduled and "schedule" not in launch.arguments:
            tiles = launch.arguments["tiles_rows"], launch.arguments["tiles_down"]
            start = max((x.end for x in found.values()), default=offset)
            schedule = found.setdefault(tiles, Schedule(*tiles, base, start))
            launch = replace(launch, arguments=launch.arguments | schedule.arguments("schedule"))
        result.append(launch)
    return result, list(found.values())


def schedule_tiles(sizes: DType, alignment: int) -> None:
    groups.write_schedule(Groups.declare(sizes), "schedule", alignment)
