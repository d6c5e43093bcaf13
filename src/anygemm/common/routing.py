"""The two kernels around a layer's experts: sorting its rows by expert, and the weighted sum.

A token with k experts has k rows. The products take those sorted by expert, with the rows that have
no expert last. Atomics choose a row's place within its expert's, which never changes its value.
"""

from __future__ import annotations

from operator import add
from typing import NamedTuple

from anygemm.common import groups
from anygemm.common.convert import digits, shape
from anygemm.common.dense import DenseMatrix, matrix_start
from anygemm.common.groups import Groups
from anygemm.common.numbers import PART_TYPES, narrow, widen
from anygemm.lang import (
    COLUMNS,
    Value,
    Variable,
    argument,
    block,
    ceil_div,
    current,
    fma,
    i32,
    lane,
    loop,
    minimum,
    shared,
    thread,
    wave,
    when,
    where,
)
from anygemm.lang.threads import barrier, from_lane, running_totals
from anygemm.lang.values import as_value
from anygemm.problem.operand import DenseKind

MAX_EXPERTS = 4096
"""Shared memory holds two counters for each."""
SUM_VECTOR = 4
_MAX_UNROLLED = 8
_LOADS_IN_FLIGHT = 4


def route(experts: DenseKind, top_k: int, capacity: int, schedules: int) -> None:
    """A counting sort. It writes `sizes`, `a_rows`, `places` and the schedules.

    `a_rows` has the token of each sorted row, and `places` each token's sorted rows. Each block
    counts all the rows, so that it waits for no other, and places only its own share.
    """
    tokens, count, share = (argument(name, i32) for name in ("tokens", "expert_count", "share"))
    chosen, rows = (
        DenseMatrix.declare("experts", experts, (tokens, as_value(top_k)), []),
        tokens * top_k,
    )
    sizes, a_rows, places = (
        matrix_start(name, []).cast(i32) for name in ("sizes", "a_rows", "places")
    )
    threads, wave_size = current().threads, current().target.wave_size
    totals, cursors = (shared(i32, capacity + 1) for _ in range(2))
    start, stop = block() * share, minimum((block() + 1) * share, rows)

    def expert_of(row: Value) -> Value:
        return _expert(chosen, row // top_k, row % top_k)

    with loop(thread(), count + 1, threads) as expert:
        totals[expert] = cursors[expert] = 0
    barrier()
    with loop(thread(), rows, _LOADS_IN_FLIGHT * threads) as first:
        some = [first + i * threads for i in range(_LOADS_IN_FLIGHT)]
        for row, expert in [(row, expert_of(minimum(row, rows - 1))) for row in some]:
            for counters, limit in ((totals, rows), (cursors, start)):
                with when(row < limit):
                    (counters + expert).atomic("add", 1)
    barrier()
    for i in range(schedules):
        with when((block() == 0) & (wave() == (i + 1) % (threads // wave_size))):
            groups.write_schedule(Groups(lambda e: totals[e], count, rows), f"schedule{i}", 1)
    with when(wave() == 0):
        before = Variable(0)
        with loop(0, count + 1, wave_size) as first:
            expert = first + lane()
            size = where(expert < count, totals[minimum(expert, count)], 0)
            through = before.value + running_totals(size, add)
            with when(expert <= count):
                cursors[expert] += through - size
                with when(block() == 0):
                    sizes[expert] = size
            before.value = from_lane(through, wave_size - 1)
    barrier()
    with loop(start + thread(), stop, threads) as row:
        place = (cursors + expert_of(row)).atomic("add", 1)
        a_rows[place], places[row] = row // top_k, place


def _expert(chosen: DenseMatrix, token: Value, slot: Value) -> Value:
    """A number that is out of range becomes the number of experts, which sorts last."""
    count, number = argument("expert_count", i32), chosen.read(token, slot, 1, COLUMNS)
    return groups.checked(number.view(PART_TYPES[chosen.kind.dtype]), count, count)


class SumKind(NamedTuple):
    rows: DenseKind
    experts: DenseKind
    weights: DenseKind
    d: DenseKind
    top_k: int
    is_sorted: bool


def weighted_sum(index: Value, kind: SumKind) -> None:
    """Adds one vector of a token's rows, in the order in which its experts were given."""
    (tokens, columns), type, top_k = shape(), PART_TYPES[kind.rows.dtype], kind.top_k
    number, token = (x.to(i32) for x in digits(index, ceil_div(columns, SUM_VECTOR)))
    source = DenseMatrix.declare("x", kind.rows, (tokens * top_k, columns), [])
    if kind.is_sorted:
        source = source.gathered("places")
    chosen = DenseMatrix.declare("experts", kind.experts, (tokens, as_value(top_k)), [])
    weights = DenseMatrix.declare("weights", kind.weights, chosen.shape, [])
    total, column = Variable(0, type.x(SUM_VECTOR)), number * SUM_VECTOR
    unrolled = max(n for n in range(1, _MAX_UNROLLED + 1) if top_k % n == 0)
    with loop(0, top_k, unrolled) as first:
        # No load depends on a condition, so that they are all in flight at once.
        for slot in (first + i for i in range(unrolled)):
            row = source.read(token * top_k + slot, column, SUM_VECTOR, COLUMNS).view(type)
            weight = widen(weights.read(token, slot, 1, COLUMNS), kind.weights.dtype, type)
            has_expert = _expert(chosen, token, slot) < argument("expert_count", i32)
            total.value = fma(row, where(has_expert, weight, 0), total.value)
    target = DenseMatrix.declare("y", kind.d, (tokens, columns), [])
    target.store(token, column, narrow(total.value, kind.d.dtype), COLUMNS)
