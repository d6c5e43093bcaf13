"""A pool of native threads, written in the kernel language. It never holds the GIL.

Tasks are claimed from one counter, by the caller too, so a worker that wakes late delays
nobody. Idle workers spin briefly and then sleep. A caller that finds the pool busy works alone.

PyTorch's OpenMP threads spin between its operations, and would keep our workers off the cores.
So for its tensors, that team takes the workers' place.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import cache

import numpy as np

from anygemm.backends.cpu.chip import Cpu
from anygemm.backends.cpu.isa import call, default_float_mode, pause
from anygemm.backends.cpu.threads import openmp, system
from anygemm.lang import Kernel, Pointer, Value, argument, constant, llvm, minimum, pointer_argument
from anygemm.lang.control import Variable, loop, otherwise, repeat_while, when
from anygemm.lang.types import global_address, i32, i64

SCRATCH_BYTES = 16 << 20
"""Each thread has this much scratch. Only the pages that kernels touch take memory."""
MAX_THREADS = 1024
SPINS = 4000
"""An idle thread spins this often, which takes about 0.1 ms."""

_LINE = 16
"""This many words keep two counters out of each other's cache lines."""


class _Word(IntEnum):
    """The pool's shared state."""

    BUSY, KERNEL, ARGUMENTS, TASKS, ACQUIRE, RELEASE, YIELD, MEMBER, SEATS = range(9)
    UNCLAIMED, DONE, WORKERS = _LINE, 2 * _LINE, 3 * _LINE


class _Worker(IntEnum):
    """Each worker's own line of it."""

    POOL, SCRATCH, LOCK, ASLEEP, SEAT = range(5)
    """A seat is the scratch of one member of an OpenMP team."""


HEADER = struct.Struct("<qqqqqq16x")
"""The arguments of `_caller`, which come before the kernel's own."""


def default_threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(
        int(asked) if asked.isdecimal() and int(asked) else system.usable_cpus(), MAX_THREADS
    )


def _caller(cpu: Cpu) -> Kernel:
    with Kernel("run", cpu.target) as kernel:
        pool, scratch = pointer_argument("pool", i64), pointer_argument("scratch")
        function = argument("kernel", global_address)
        tasks, helpers = argument("tasks", i64), argument("helpers", i64)
        start_team = argument("start_team", global_address)
        arguments = argument("arguments", global_address, record_bytes=64)
        with default_float_mode(scratch.advance(-8)):
            shares = Variable(False)
            with when(helpers > 0):
                shares.value = (pool + _Word.BUSY).compare_and_swap(0, 1) == 0
            with when(shares.value):
                pool[_Word.KERNEL], pool[_Word.ARGUMENTS] = function.view(i64), arguments.view(i64)
                pool[_Word.TASKS], pool[_Word.DONE] = tasks, 0
                (pool + _Word.UNCLAIMED).atomic("exchange", tasks)
                with when(start_team.view(i64) == 0):
                    _wake(pool, minimum(helpers, tasks - 1))
                    _work(pool, scratch)
                with otherwise():
                    pool[_Word.SEATS] = helpers + 1
                    usual = constant(0, i32)  # the team's size, and flags
                    call(start_team, _address(pool, _Word.MEMBER), pool.address, usual, usual)
                _wait_until_done(pool, tasks)
                (pool + _Word.BUSY).atomic("exchange", 0)
            with otherwise(), loop(0, tasks) as task:
                call(function, arguments, task.to(i32), scratch.address)
    return kernel


def _worker(cpu: Cpu) -> Kernel:
    with Kernel("work", cpu.target) as kernel:
        me = Pointer(argument("me", global_address, record_bytes=8), i64)
        pool = Pointer(_address(me, _Worker.POOL), i64)
        scratch = Pointer(_address(me, _Worker.SCRATCH), i64)
        idle = Variable(0)
        with default_float_mode(scratch.advance(-8)), repeat_while(Variable(True)):
            pause()
            idle.value += 1
            with when(_has_work(pool)):
                _work(pool, scratch)
                idle.value = 0
            with when(idle.value > SPINS):
                _sleep(pool, me)
                idle.value = 0
    return kernel


def _member(cpu: Cpu) -> Kernel:
    """Each thread of an OpenMP team runs this."""
    with Kernel("join", cpu.target) as kernel:
        pool = Pointer(argument("pool", global_address, record_bytes=8), i64)
        seat = (pool + _Word.SEATS).atomic("add", -1) - 1
        with when(seat >= 0):
            scratch = Pointer(_address(pool + (_Word.WORKERS + seat * _LINE), _Worker.SEAT), i64)
            with default_float_mode(scratch.advance(-8)):
                _work(pool, scratch)
    return kernel


def _work(pool: Pointer, scratch: Pointer) -> None:
    more = Variable(True)
    with repeat_while(more):
        # The job is read after the claim: it cannot end while this task is open.
        left = (pool + _Word.UNCLAIMED).atomic("add", -1)
        more.value = left > 1
        with when(left > 0):
            function, arguments = _address(pool, _Word.KERNEL), _address(pool, _Word.ARGUMENTS)
            call(function, arguments, (pool[_Word.TASKS] - left).to(i32), scratch.address)
            (pool + _Word.DONE).atomic("add", 1)


def _sleep(pool: Pointer, me: Pointer) -> None:
    (me + _Worker.ASLEEP).atomic("exchange", 1)
    # Whoever clears the flag decides: if a caller did, it has released the lock.
    must_wait = Variable(True)
    with when(_has_work(pool)):
        must_wait.value = (me + _Worker.ASLEEP).atomic("exchange", 0) == 0
    with when(must_wait.value):
        acquire, lock = _address(pool, _Word.ACQUIRE), _address(me, _Worker.LOCK)
        call(acquire, lock, constant(1, i32), result=i32)


def _wake(pool: Pointer, count: Value) -> None:
    with loop(0, count) as i:
        worker = pool + (_Word.WORKERS + i * _LINE)
        with when((worker + _Worker.ASLEEP).observe() == 1):
            with when((worker + _Worker.ASLEEP).atomic("exchange", 0) == 1):
                call(_address(pool, _Word.RELEASE), _address(worker, _Worker.LOCK))


def _wait_until_done(pool: Pointer, tasks: Value) -> None:
    waiting, spins = Variable((pool + _Word.DONE).observe() < tasks), Variable(0, i64)
    with repeat_while(waiting):
        pause()
        spins.value += 1
        with when(spins.value > SPINS):
            call(_address(pool, _Word.YIELD), result=i32)
        waiting.value = (pool + _Word.DONE).observe() < tasks


def _has_work(pool: Pointer) -> Value:
    return (pool + _Word.UNCLAIMED).observe() > 0


def _address(words: Pointer, index: int) -> Value:
    return words[index].view(global_address)


def _function(name: str, result: type | None, *arguments: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _forever(thing: object) -> None:
    """Workers outlive the interpreter, and so must their code and memory."""
    _function("Py_IncRef", None, ctypes.py_object)(thing)


class _Scratch(threading.local):
    def __init__(self) -> None:
        memory = np.empty(SCRATCH_BYTES + 8192, np.uint8)
        self.place = memory, memory.ctypes.data // 4096 * 4096 + 8192


class Pool:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_lasting(_caller, cpu))
        self._scratch = _Scratch()
        self._reset()
        system.after_fork(self._reset)

    def run(self, kernel: int, tasks: int, threads: int, arguments: bytes, library: int) -> None:
        """`library` is the handle of one whose OpenMP threads may serve, or 0."""
        start_team = openmp.starter(library, threads) if library and threads > 1 else 0
        if start_team and threads > self._seats:
            self._add_seats(threads)
        elif not start_team and threads - 1 > self._workers:
            self._grow(threads - 1)
        # At exit a daemon thread loses its thread-local data, but not its variables.
        _memory, scratch = self._scratch.place
        header = HEADER.pack(self._address, scratch, kernel, tasks, threads - 1, start_team)
        self._run(header + arguments)

    def _reset(self) -> None:
        self._words = np.zeros(_Word.WORKERS + MAX_THREADS * _LINE, np.int64)
        _forever(self._words)
        self._address, self._workers, self._seats = self._words.ctypes.data, 0, 0
        self._growing = threading.Lock()
        for word, function in (
            (_Word.ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock),
            (_Word.RELEASE, ctypes.pythonapi.PyThread_release_lock),
            (_Word.YIELD, system.yield_function()),
        ):
            self._words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def _add_seats(self, seats: int) -> None:
        with self._growing:
            self._words[_Word.MEMBER] = _lasting(_member, self._cpu)
            while self._seats < seats:
                self._words[_Word.WORKERS + self._seats * _LINE + _Worker.SEAT] = _lasting_scratch()
                self._seats += 1

    def _grow(self, workers: int) -> None:
        pointer = ctypes.c_void_p
        with self._growing:
            while self._workers < workers:
                lock = _function("PyThread_allocate_lock", pointer)()
                _function("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
                me = self._words[_Word.WORKERS + self._workers * _LINE :]
                me[: _Worker.ASLEEP] = self._address, _lasting_scratch(), lock
                start = _function("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
                if start(_lasting(_worker, self._cpu), me.ctypes.data) == -1:
                    raise RuntimeError("could not start a thread; lower set_num_threads")
                self._workers += 1


def _lasting_scratch() -> int:
    memory, address = _Scratch().place
    _forever(memory)
    return address


@cache
def _lasting(trace: Callable[[Cpu], Kernel], cpu: Cpu) -> int:
    """Gives the address of code that is never freed."""
    function = llvm.Function(trace(cpu))
    _forever(function)
    return function.address
