"""The console, tables and units that the commands print with."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from anygemm.bench import Result

# Names come from users' files, so nothing is read as markup.
console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    if title:
        console.print(title, soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, name in enumerate(header):
        table.add_column(name, justify="left" if i < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def print_results(title: str, results: Iterable[Result]) -> None:
    rows = []
    for result in results:
        ours = result.timings["anygemm"].seconds
        for name, (seconds, error) in result.timings.items():
            label = (result.workload, f"anygemm {result.plan}") if name == "anygemm" else ("", name)
            ratio = "" if name == "anygemm" else f"{seconds / ours:.2f}x"
            gflops = f"{result.flops / seconds / 1e9:,.0f}"
            rows.append((*label, duration(seconds), gflops, f"{error:.0e}", ratio))
    print_table(title, ("work", "by", "time", "GFLOP/s", "error", "speed-up"), rows, text_columns=2)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def size(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
