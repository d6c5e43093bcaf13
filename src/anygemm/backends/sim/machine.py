"""Executes a kernel's trace. Each wave runs until it must wait, and then the next one does.

Wave w of many blocks runs as one, under a mask, so that NumPy has long arrays to work on.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import cache
from operator import is_
from typing import Any

import numpy as np

from anygemm.backends.sim.memory import Array, Fault, GlobalMemory, Region, SharedMemory
from anygemm.backends.sim.values import OPERATIONS, as_bytes, dtype_of, spread
from anygemm.lang import Kernel, LaneLayout, Type
from anygemm.lang.trace import Op

Waiting = Generator[Callable[[], bool], None, None]
"""A running wave, which yields a test for whatever it must wait for."""
Model = Callable[..., Any]
"""A model of an instruction takes the wave, the op and its operands, and gives a value or waits."""

_EVERY_LANE = np.ones((1, 1, 1), bool)
_SHARED_BYTES_AT_ONCE = 2 << 20
_LANES_AT_ONCE = 1 << 16
_ALIASES = frozenset({"read", "shuffle", "vector", "view", "fence_operand"})
"""These operations give registers another name, and write none."""

CLOCK, PDL_WAIT, PROXY_FENCE, MBARRIER_INIT_FENCE = _EVENTS = range(4)
"""The rows of `Wave.seen`."""


class SimulationError(RuntimeError):
    """A kernel raced, hung, left out a fence, or touched memory that is not its own."""


def simulate(
    kernel: Kernel,
    blocks: int,
    arguments: Mapping[str, Any],
    memory: GlobalMemory,
    models: Mapping[str, Model],
    cluster: int = 1,
) -> None:
    by_smem = _SHARED_BYTES_AT_ONCE // (kernel.shared_bytes + 1)
    at_once = max(min(by_smem, _LANES_AT_ONCE // kernel.threads) // cluster, 1) * cluster
    arguments = {
        name: arguments[name]
        if declared.record_bytes
        else np.full((1, 1, 1), arguments[name], dtype_of(declared.register.type))
        for name, declared in kernel.arguments.items()
    }
    with np.errstate(all="ignore"):
        for first in range(0, blocks, at_once):
            numbers = np.arange(first, min(first + at_once, blocks), dtype=np.int32)
            BlockBatch(kernel, numbers, memory, models, cluster).run(arguments)


@dataclass(eq=False)
class BlockBatch:
    """Some blocks of a grid, and what their waves share."""

    kernel: Kernel
    numbers: Array
    memory: GlobalMemory
    models: Mapping[str, Model]
    cluster: int

    def __post_init__(self) -> None:
        kernel = self.kernel
        self.wave_count = kernel.threads // kernel.target.wave_size
        self.shared = SharedMemory(len(self.numbers), kernel.shared_bytes, self.wave_count)
        self.uses_pdl = any(_name(op).startswith("griddepcontrol.") for op in kernel.walk())
        self.running = set(range(self.wave_count))
        self.meetings: dict[Any, list[Wave]] = {}
        self.state: dict[str, Any] = {}
        """What the models keep for the blocks."""

    def run(self, arguments: Mapping[str, Any]) -> None:
        waves = [Wave(self, number, arguments) for number in range(self.wave_count)]
        queue: deque[tuple[Wave, Waiting, Callable[[], bool]]] = deque(
            (wave, wave.execute(self.kernel.body), lambda: True) for wave in waves
        )
        stalled = 0
        while queue:
            wave, steps, is_ready = queue.popleft()
            try:
                if stalled > len(queue):
                    raise Fault("every wave is waiting: they do not all reach the same barrier")
                stalled += 1
                while is_ready():
                    stalled, is_ready = 0, next(steps)
                queue.append((wave, steps, is_ready))
            except StopIteration:
                stalled = 0
                self.running.remove(wave.number)
            except Fault as fault:
                file, line = wave.op.line
                where = f"{file}:{line}, in wave {wave.number} of kernel {self.kernel.name}"
                raise SimulationError(f"{fault}\n  at {where}") from None


class Wave:
    """The wave of one number in each of the blocks."""

    op: Op

    def __init__(self, blocks: BlockBatch, number: int, arguments: Mapping[str, Any]) -> None:
        self.blocks, self.number = blocks, number
        self.shape = len(blocks.numbers), blocks.kernel.target.wave_size
        self.mask: Array = _EVERY_LANE
        self._all_threads = np.nonzero(np.ones(self.shape))
        self._block_ids = blocks.numbers[:, None, None]
        self._wave_id = np.full((1, 1, 1), number, np.int32)
        lanes = np.arange(self.shape[1], dtype=np.int32)
        self._thread_ids: Array = lanes[None, :, None] + number * self.shape[1]
        self.seen = np.zeros((len(_EVENTS), blocks.wave_count), np.uint32)
        """Each wave's latest time, and that of its last fences, as barriers have told this one."""
        self.clock = self.seen[CLOCK]
        self.clock[number] = 1
        self.unfenced: dict[int, Op] | None = None
        """The writer of each register written since the last `wgmma.fence`, if there was one."""
        self.state: dict[str, Any] = {}
        """What the models keep for this wave."""
        self._memo: dict[int, tuple[list[Any], Array]] = {}
        """Each operation's last operands and result, since most are the same in every iteration."""
        self.values: list[Any] = [None] * blocks.kernel.registers
        for name, declared in blocks.kernel.arguments.items():
            self.values[declared.register.number] = arguments[name]

    def execute(self, body: list[Op]) -> Waiting:
        values, memo = self.values, self._memo
        for op in body:
            if self.unfenced is not None:
                _track_write(op, self.unfenced)
            operands = [values[register[0]] for register in op.operands]
            if op.name in OPERATIONS:
                number = op.results[0][0]
                last = memo.get(number)
                if last is None or not all(map(is_, last[0], operands)):
                    last = memo[number] = operands, OPERATIONS[op.name](op, *operands)
                values[number] = last[1]
                continue
            self.op = op
            if op.name == "instruction":
                result = self.blocks.models[op.detail.model or op.detail.name](self, op, *operands)
            else:
                result = getattr(self, f"op_{op.name}")(op, *operands)
            if isinstance(result, np.ndarray):
                values[op.results[0].number] = result
            elif result is not None:
                yield from result

    # What models use

    @property
    def memory(self) -> GlobalMemory:
        """Global memory, which under PDL is the previous kernel's until the wait."""
        if self.blocks.uses_pdl and not self.seen[PDL_WAIT].any():
            raise Fault("access to global memory under PDL; a griddepcontrol.wait is missing")
        return self.blocks.memory

    def record(self, event: int) -> None:
        """Notes a fence, which covers this wave's accesses so far and no later ones."""
        self.seen[event, self.number] = self.clock[self.number]
        self.clock[self.number] += 1

    def spread(self, x: Array) -> Array:
        return spread(x, self.shape)

    def active(self) -> tuple[Array, ...]:
        """The block and the lane of each running thread."""
        if self.mask is _EVERY_LANE:
            return self._all_threads
        return np.nonzero(self.spread(self.mask)[..., 0])

    def whole_blocks(self) -> Array:
        """The running blocks, for an instruction that needs all lanes."""
        if self.mask is _EVERY_LANE:
            return np.arange(self.shape[0])
        mask = self.spread(self.mask)[..., 0]
        if (mask.any(axis=1) != mask.all(axis=1)).any():
            raise Fault("only some lanes reach an operation that needs the whole wave")
        return np.flatnonzero(mask[:, 0])

    def first_lane(self, x: Array) -> Array:
        """Gives the first running lane's value, on which all running lanes must agree."""
        if x.shape[1] == 1:
            return x
        lanes = self.spread(self.mask).argmax(axis=1)
        first = np.take_along_axis(self.spread(x), lanes[:, None], 1)
        if (self.mask & (x != first)).any():
            raise Fault("lanes differ on a value that must be the same in all")
        return first

    def scattered(self, where: Any, data: Array, type: Type) -> Array:
        """Builds a value from the bytes of some of its blocks, threads or elements."""
        if data.size == self.shape[0] * self.shape[1] * type.size:
            return np.ascontiguousarray(data).reshape(*self.shape, -1).view(dtype_of(type))
        result = np.zeros((*self.shape, type.length), dtype_of(type))
        result[where] = data.view(result.dtype).reshape(result[where].shape)
        return result

    def read_shared(self, region: Region, at: int = 0) -> Array:
        return self.blocks.shared.read(region, self.number, self.clock, at)

    def write_shared(self, region: Region, data: Array, at: int = 0, by_tma: bool = False) -> None:
        self.blocks.shared.write(region, data, self.number, self.clock, at, by_tma)

    def meet(self, key: Any, expected: Callable[[], int]) -> Waiting:
        """Waits for that many waves. Afterwards each knows all that the others did."""
        self.whole_blocks()
        meetings = self.blocks.meetings
        present = meetings.setdefault(key, [])
        present.append(self)
        yield lambda: meetings.get(key) is not present or len(present) >= expected()
        if meetings.get(key) is present:
            del meetings[key]
            seen = np.max([wave.seen for wave in present], axis=0)
            for wave in present:
                wave.seen[:] = seen
                wave.clock[wave.number] += 1

    def arrive(self, key: Any) -> None:
        """Counts towards a meeting, and goes on. The others learn what it had done by now."""
        self.whole_blocks()
        stand_in = copy.copy(self)
        stand_in.seen = self.seen.copy()
        self.blocks.meetings.setdefault(key, []).append(stand_in)
        self.clock[self.number] += 1

    # Control

    def op_variable(self, op: Op) -> Array:
        return _zeros(op.results[0].type)

    def op_read(self, op: Op, held: Array) -> Array:
        return held

    def op_write(self, op: Op, old: Array, new: Array) -> None:
        self.values[op.operands[0].number] = (
            new if self.mask is _EVERY_LANE else np.where(self.mask, new, old)
        )

    def op_when(self, op: Op, condition: Array) -> Waiting:
        outer = self.mask
        for body, mask in zip(op.bodies, (outer & condition, outer & ~condition), strict=True):
            if body and mask.any():
                self.mask = _EVERY_LANE if mask.all() else mask
                yield from self.execute(body)
        self.mask = outer

    def op_loop(self, op: Op, counter: Array, stop: Array, step: Array) -> Waiting:
        outer = mask = self.mask
        while (mask := mask & (counter < stop)).any():
            self.mask = _EVERY_LANE if mask.all() else mask
            self.values[op.results[0].number] = counter
            yield from self.execute(op.bodies[0])
            counter = counter + step
        self.mask = outer

    def op_while(self, op: Op, condition: Array) -> Waiting:
        outer = mask = self.mask
        while (mask := mask & self.values[op.operands[0].number]).any():
            self.mask = mask
            yield from self.execute(op.bodies[0])
        self.mask = outer

    # Threads

    def op_block(self, op: Op) -> Array:
        return self._block_ids

    def op_thread(self, op: Op) -> Array:
        return self._thread_ids

    def op_wave(self, op: Op) -> Array:
        return self._wave_id

    def op_uniform(self, op: Op, x: Array) -> Array:
        if self.blocks.kernel.target.triple.startswith("nvptx"):
            self.whole_blocks()
        return self.first_lane(x)

    def op_from_lane(self, op: Op, x: Array, source: Array) -> Array:
        self.whole_blocks()
        return np.take_along_axis(self.spread(x), self.spread(source) % self.shape[1], 1)

    def op_barrier(self, op: Op) -> Waiting:
        return self.meet("block", lambda: self.blocks.wave_count)

    # Memory

    def op_load(self, op: Op, address: Array) -> Array:
        type = op.results[0].type
        where, addresses = self._addresses(op, address)
        if op.operands[0].type.kind == "shared":
            data = self.read_shared(self.blocks.shared.region(where[0], addresses, type.size))
        else:
            data = self.memory.read(addresses, type.size)
        return self.scattered(where, data, type)

    def op_store(self, op: Op, address: Array, value: Array) -> None:
        (where, addresses), size = self._addresses(op, address), op.operands[1].type.size
        data = as_bytes(self.spread(value)[where].reshape(-1, size // value.itemsize))
        if op.operands[0].type.kind == "shared":
            self.write_shared(self.blocks.shared.region(where[0], addresses, size), data)
        else:
            self.memory.write(addresses, data)

    def op_atomic(self, op: Op, address: Array, value: Array) -> Array:
        threads = self.active()
        addresses, terms = self.spread(address)[threads][:, 0], self.spread(value)[threads][:, 0]
        if op.operands[0].type.kind != "shared":
            found = self.atomic(op.detail, addresses, terms)
        elif op.detail == "add":
            found = self.blocks.shared.atomic_add(threads[0], addresses, terms, self.clock)
        else:
            raise Fault("the simulator's only atomic on shared memory is add")
        return self.scattered(threads, found, op.results[0].type)

    def atomic(self, operation: str, addresses: Array, terms: Array) -> Array:
        """Updates global memory lane by lane, and gives the bytes that each lane found."""
        found, memory = np.empty_like(terms), self.memory
        combine: Any = {"add": np.add, "max": np.maximum}.get(operation, lambda old, new: new)
        left = np.arange(len(addresses))
        while left.size:
            now = left[np.unique(addresses[left], return_index=True)[1]]
            found[now] = memory.read(addresses[now], terms.itemsize).view(terms.dtype)[:, 0]
            memory.write(addresses[now], as_bytes(combine(found[now], terms[now])[:, None]))
            left = np.setdiff1d(left, now)
            if operation == "max":
                held = memory.read(addresses[left], terms.itemsize).view(terms.dtype)[:, 0]
                found[left], left = held, left[terms[left] > held]
        return as_bytes(found[:, None])

    def _addresses(self, op: Op, address: Array) -> tuple[tuple[Array, ...], Array]:
        """Gives the running threads and their addresses, which must be aligned."""
        where = self.active()
        starts = self.spread(address)[where[0], where[1], 0]
        if (starts & op.detail - 1).any():
            raise Fault(f"access that is not aligned to {op.detail} bytes")
        return where, starts


def _name(op: Op) -> str:
    return str(op.detail.name) if op.name == "instruction" else op.name


def _track_write(op: Op, writers: dict[int, Op]) -> None:
    if op.name == "write":
        variable, value = op.operands
        writers[variable.number] = writers.get(value.number, op)
    elif _name(op) in _ALIASES:
        for operand in op.operands:
            if operand.number in writers:
                writers[op.results[0].number] = writers[operand.number]
    elif op.results:
        writers[op.results[0].number] = op


@cache
def _zeros(type: Type) -> Array:
    return np.zeros((1, 1, type.length), dtype_of(type))


@cache
def _coordinates(layout: LaneLayout) -> tuple[Array, ...]:
    return tuple(np.moveaxis(np.array(layout.places()), -1, 0))


def matrix_of(frag: Array, layout: LaneLayout) -> Array:
    """Turns [block, lane, slot] into [block, row, column]."""
    rows, columns = _coordinates(layout)
    matrix = np.zeros((len(frag), *layout.shape), frag.dtype)
    matrix[:, rows, columns] = frag
    has_copies = rows.size > matrix[0].size
    if has_copies and not np.array_equal(matrix[:, rows, columns], frag, equal_nan=True):
        raise Fault("lanes that must hold the same element of a matrix operand differ")
    return matrix


def accumulate(a: Array, b: Array, acc: Array, layout: LaneLayout) -> Array:
    """Gives acc + a @ b.T, exact until one last rounding."""
    wide = np.float64 if acc.dtype.kind == "f" else np.int64
    product = a.astype(wide) @ b.astype(wide).mT
    rows, columns = _coordinates(layout)
    return np.ascontiguousarray(product[:, rows, columns] + acc, acc.dtype)
