"""What every back end offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from anygemm.common.convert import ConversionKind
from anygemm.formats import Format
from anygemm.problem.gemm import Problem
from anygemm.problem.layout import Layout
from anygemm.problem.operand import Arguments
from anygemm.runtime.arguments import Launcher
from anygemm.runtime.plan import Launch, Plan


class Backend(ABC):
    @abstractmethod
    def layout(self, format: Format) -> Layout: ...

    @abstractmethod
    def solutions(self, problem: Problem) -> Iterator[Plan]:
        """Gives every plan that can run the problem, best first."""

    @abstractmethod
    def each(
        self, count: int, work: Callable[..., None], settings: tuple[Any, ...], arguments: Arguments
    ) -> Launch:
        """Makes a launch that runs `work(index, *settings)` for every index below `count`."""

    @abstractmethod
    def blocks(
        self,
        count: int,
        threads: int,
        work: Callable[..., None],
        settings: tuple[Any, ...],
        arguments: Arguments,
    ) -> Launch:
        """Makes a launch in which each block runs `work(*settings)`. A CPU's have one thread."""

    def quantizer(
        self, conversion: ConversionKind, rule: str | None, matrices: int, arguments: Arguments
    ) -> list[Launch]:
        """Gives launches that do the work of `common.quantize` faster, if it has such kernels.

        Their workspace has a word for each matrix that has a tensor scale, and starts as zeros.
        """
        return []

    @abstractmethod
    def launcher(self, launch: Launch) -> Launcher: ...
