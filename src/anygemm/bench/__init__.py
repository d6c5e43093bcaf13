"""Times anygemm beside its peers: in turn, on random data and cold weights, all checked."""

from anygemm.bench.race import Result, Rival, Timing, describe_machine, race, use_threads
from anygemm.bench.workload import Workload, measure

__all__ = [
    "Result",
    "Rival",
    "Timing",
    "Workload",
    "describe_machine",
    "measure",
    "race",
    "use_threads",
]
