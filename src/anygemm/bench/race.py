"""Fair timing: rivals take turns, and each gets the median of its rounds."""

from __future__ import annotations

import importlib.util
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import anygemm
from anygemm.dispatch import cpu_backend, device_name, open_device

ROUNDS = 7
CPU_ROUND_SECONDS = 0.05
GPU_ROUND_SECONDS = 0.002
SETTLE_SECONDS = 0.25
"""A pause that outlasts the spinning of OpenBLAS's and OpenMP's idle threads."""


class Rival(NamedTuple):
    call: Callable[[int], Any]
    """Runs the product on the copy of the weights that has the given index."""
    copies: int = 1


class Timing(NamedTuple):
    seconds: float
    error: float
    """The largest absolute error, divided by the largest magnitude of the result."""


class Result(NamedTuple):
    workload: str
    plan: str
    flops: int
    timings: dict[str, Timing]
    """Each rival's timing, by name. Our own rivals' names start with "anygemm"."""

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"timings": {k: v._asdict() for k, v in self.timings.items()}}


def race(rivals: Mapping[str, Rival], device: str, rounds: int = ROUNDS) -> dict[str, float]:
    """Gives each rival's median time for one call, in seconds."""
    if device.startswith("sim"):
        raise ValueError("the simulator cannot be timed; choose a real device")
    timer = _on_cpu if device == "cpu" else _by_graph_replay
    timers = {name: timer(rival) for name, rival in rivals.items()}
    laps = [{name: lap() for name, lap in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in rivals}


def use_threads(count: int) -> None:
    """Sets the thread count of anygemm and of every peer."""
    from threadpoolctl import threadpool_limits

    anygemm.set_num_threads(count)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").set_num_threads(count)
    threadpool_limits(count)


def describe_machine(device: str) -> dict[str, Any]:
    driver = open_device(device_name(device))[1]
    if driver is not None:
        return {"device": driver.name, "anygemm": anygemm.__version__}
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpu = cpu_backend().cpu
    name = f"{next(models, platform.machine())} ({cpu.target.name}, {cpu.name})"
    return {"device": name, "threads": anygemm.get_num_threads(), "anygemm": anygemm.__version__}


def _on_cpu(rival: Rival) -> Callable[[], float]:
    def lap() -> float:
        if anygemm.get_num_threads() > 1:
            time.sleep(SETTLE_SECONDS)
        rival.call(rival.copies - 1)
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < CPU_ROUND_SECONDS or not calls:
            rival.call(calls % rival.copies)
            calls += 1
        return elapsed / calls

    return lap


def _by_graph_replay(rival: Rival) -> Callable[[], float]:
    import torch

    def captured(calls: int) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for i in range(calls):
                rival.call(i % rival.copies)
            graph.capture_end()

        def lap() -> float:
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            return float(start.elapsed_time(stop)) / 1000 / calls

        return lap

    rival.call(0)
    torch.cuda.synchronize()
    once = captured(rival.copies)
    repeats = min(int(GPU_ROUND_SECONDS / once()), 200) // rival.copies
    return captured(repeats * rival.copies) if repeats > 1 else once
