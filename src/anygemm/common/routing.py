"""The two kernels around a layer's experts: sorting its rows by expert, and the weighted sum.

A token with k experts has k rows. The products take those sorted by expert, with the rows that have
no expert last. Atomics choose a row's place within its expert's, which never changes its value.
"""

from __future__ import annotations

from operator import add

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
    ceil_div,
    current,
    fma,
    i32,
    lane,
    loop,
    maximum,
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

MAX_EXPERTS = 8192
"""Shared memory holds a counter for each."""
SUM_VECTOR = 4
_MAX_UNROLLED = 8


def route(experts: DenseKind, capacity: int, schedules: int) -> None:
    """A counting sort, by one block. It writes `sizes`, `a_rows`, `places` and the schedules.

    `a_rows` has the token of each sorted row, and `places` each token's sorted rows, or -1.
    """
    tokens, top_k, count = (argument(name, i32) for name in ("tokens", "top_k", "expert_count"))
    chosen = DenseMatrix.declare("experts", experts, (tokens, top_k), [])
    sizes, a_rows, places = (
        matrix_start(name, []).cast(i32) for name in ("sizes", "a_rows", "places")
    )
    counters, threads, wave_size = (
        shared(i32, capacity + 1),
        current().threads,
        current().target.wave_size,
    )

    def expert_of(row: Value) -> Value:
        number = chosen.read(row // top_k, row % top_k, 1, COLUMNS).view(PART_TYPES[experts.dtype])
        return where((number >= 0) & (number < count), number, count).to(i32)

    with loop(thread(), count + 1, threads) as expert:
        counters[expert] = 0
    barrier()
    with loop(thread(), tokens * top_k, threads) as row:
        places[row] = (counters + expert_of(row)).atomic("add", 1)
    barrier()
    for i in range(schedules):
        with when(wave() == i % (threads // wave_size)):
            groups.write_schedule(
                Groups(lambda e: counters[e], count, tokens * top_k), f"schedule{i}", 1
            )
    barrier()
    with when(wave() == 0):
        before = Variable(0)
        with loop(0, count + 1, wave_size) as first:
            expert = minimum(first + lane(), count)
            size = where(first + lane() < count, counters[expert], 0)
            through = before.value + running_totals(size, add)
            with when(first + lane() <= count):
                sizes[expert], counters[expert] = size, through - size
            before.value = from_lane(through, wave_size - 1)
    barrier()
    with loop(thread(), tokens * top_k, threads) as row:
        expert = expert_of(row)
        place = counters[expert] + places[row]
        a_rows[place], places[row] = row // top_k, where(expert < count, place, -1)


def weighted_sum(
    index: Value, rows: DenseKind, weights: DenseKind, d: DenseKind, top_k: int
) -> None:
    """Adds one vector of a token's rows, in the order in which its experts were given."""
    (tokens, columns), type = shape(), PART_TYPES[rows.dtype]
    number, token = (x.to(i32) for x in digits(index, ceil_div(columns, SUM_VECTOR)))
    source = DenseMatrix.declare("x", rows, (tokens * top_k, columns), [])
    factors = DenseMatrix.declare("weights", weights, (tokens, as_value(top_k)), [])
    places, total = matrix_start("places", []).cast(i32), Variable(0, type.x(SUM_VECTOR))
    unrolled = max(n for n in range(1, _MAX_UNROLLED + 1) if top_k % n == 0)
    with loop(0, top_k, unrolled) as first:
        # No load depends on a condition, so that they are all in flight at once.
        for slot in (first + i for i in range(unrolled)):
            place = places[token * top_k + slot]
            values = source.read(maximum(place, 0), number * SUM_VECTOR, SUM_VECTOR, COLUMNS).view(
                type
            )
            weight = widen(factors.read(token, slot, 1, COLUMNS), weights.dtype, type)
            total.value = where(place >= 0, fma(values, weight, total.value), total.value)
    target = DenseMatrix.declare("y", d, (tokens, columns), [])
    target.store(token, number * SUM_VECTOR, narrow(total.value, d.dtype), COLUMNS)
