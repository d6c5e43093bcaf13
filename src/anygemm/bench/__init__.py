"""Times anygemm against its peers, on random data and cold weights, and checks every result."""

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
