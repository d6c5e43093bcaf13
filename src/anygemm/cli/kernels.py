"""`anygemm compile` and `anygemm layout`: inspect kernels and instructions with no GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygemm import offline
from anygemm.backends import amd
from anygemm.backends.amd.code_object import code_object
from anygemm.backends.amd.isa.matrix import catalogue
from anygemm.cli.output import console, print_table
from anygemm.lang import LaneLayout, llvm


def compile(
    target: Annotated[str, Option(help=f"One of {', '.join(amd.TARGETS)}, or sm_80 to sm_120.")],
    a: Annotated[str, Option("--activations", "-a", help="A's format or type.")] = "bfloat16",
    b: Annotated[str, Option("--weights", "-b", help="B's format or type.")] = "mxfp6",
    m: Annotated[int, Option("-m", min=1)] = 4096,
    n: Annotated[int, Option("-n", min=1)] = 4096,
    k: Annotated[int, Option("-k", min=1)] = 4096,
    layouts: Annotated[str, Option(help="Of A and B: r for rows, c for columns.")] = "rc",
    out_dtype: Annotated[str | None, Option(help="D's type.")] = None,
    solution: Annotated[str | None, Option(help="By name; by default, the best.")] = None,
    out: Annotated[Path, Option(file_okay=False, help="The folder to write to.")] = Path("build"),
) -> None:
    """Write a product's assembly and code objects, with no GPU, and report what they use."""
    plans = {plan.name: plan for plan in offline.plans(target, a, b, (m, n, k), layouts, out_dtype)}
    if solution not in (None, *plans):
        raise ValueError(f"solution must be one of {', '.join(map(repr, plans))}")
    plan = plans[solution or next(iter(plans))]
    rows, out = list[tuple[str, ...]](), out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    for i, launch in enumerate(plan.launches):
        kernel = launch.key.trace()
        assembly, stem = llvm.assembly(kernel), f"{target}-{a}-{b}-{i}-{kernel.name}"
        if not target.startswith("gfx"):
            (out / f"{stem}.ptx").write_text(assembly)
            rows.append((str(out / f"{stem}.ptx"), "", "", str(kernel.shared_bytes), "", ""))
            continue
        (out / f"{stem}.s").write_text(assembly)
        (out / f"{stem}.hsaco").write_bytes(code_object(kernel))
        rows.append((f"{out / stem}.s, .hsaco", *map(str, offline.Resources.of(assembly))))
    console.print(str(plan), end="\n\n", soft_wrap=True)
    header = ("files", "VGPRs", "SGPRs", "LDS bytes", "spilled bytes", "waves per SIMD")
    print_table("", header, rows)


def layout(
    instruction: Annotated[str, Argument(help="As in assembly. Leave it out for a list.")] = "",
    target: Annotated[str | None, Option(help="By default, the first that has it.")] = None,
    a: Annotated[str | None, Option("-a", help="A's element, if it takes several.")] = None,
    b: Annotated[str | None, Option("-b", help="B's element.")] = None,
) -> None:
    """Draw which lane holds which element of an AMD matrix instruction."""
    offered = [
        (name, x)
        for name in ([target] if target else amd.TARGETS)
        for x in catalogue(amd.target(name))
    ]
    if not instruction:
        chips: dict[str, dict[str, None]] = {}
        for name, matrix in offered:
            chips.setdefault(matrix.name, {})[name] = None
        print_table("", ("instruction", "targets"), [(k, " ".join(v)) for k, v in chips.items()], 2)
        return
    for name, matrix in offered:
        wanted = zip((a, b), matrix.elements, strict=True)
        if matrix.name == instruction and all(want in (None, repr(has)) for want, has in wanted):
            console.print(f"{instruction} on {name}. Each cell is lane:slot.")
            _draw(f"A, {matrix.elements[0]}: rows down, K across", matrix.a)
            _draw(f"B, {matrix.elements[1]}: columns down, K across", matrix.b)
            _draw(f"C and D, {matrix.accumulator}", matrix.c)
            if matrix.scales:
                _draw("Scales of either: rows down, blocks across", matrix.scales.layout)
            return
    raise ValueError(f"no such instruction or elements: {instruction}; `anygemm layout` lists them")


def _draw(title: str, layout: LaneLayout) -> None:
    """Prints which lane and slot hold each element. A run of adjacent slots shares a cell."""
    length, axis = layout.run
    holders: dict[tuple[int, int], list[str]] = {}
    for lane, places in enumerate(layout.places()):
        for slot in range(0, len(places), length):
            holders.setdefault(places[slot], []).append(f"{lane}:{_label(slot, length)}")
    steps = [length if axis == side else 1 for side in range(2)]
    rows, columns = (
        range(0, extent, step) for extent, step in zip(layout.shape, steps, strict=True)
    )
    grid = [["", *(_label(j, steps[1]) for j in columns)]]
    grid += ([_label(i, steps[0]), *(",".join(holders[i, j]) for j in columns)] for i in rows)
    width = max(len(cell) for line in grid for cell in line)
    lines = (" ".join(cell.rjust(width) for cell in line) for line in grid)
    console.print("\n".join(["", title, *lines]), soft_wrap=True)


def _label(first: int, length: int) -> str:
    return f"{first}-{first + length - 1}" if length > 1 else str(first)
