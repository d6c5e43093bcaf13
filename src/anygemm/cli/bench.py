"""`anygemm bench`: times products against the installed peers."""

from __future__ import annotations

import json
from itertools import product
from pathlib import Path
from typing import Annotated

from typer import Option

from anygemm.bench import Workload, describe_machine, measure, use_threads
from anygemm.cli.output import console, print_results
from anygemm.dispatch import device_name
from anygemm.formats import FORMATS


def bench(
    weights: Annotated[
        list[str] | None, Option("--weights", "-b", help="B's format or type; repeatable.")
    ] = None,
    activations: Annotated[
        str, Option("--activations", "-a", help="A's; float32 on a CPU, else bfloat16.")
    ] = "",
    m: Annotated[list[int] | None, Option("-m", min=1, help="Rows of A; repeatable.")] = None,
    n: Annotated[int, Option("-n", min=1)] = 4096,
    k: Annotated[int, Option("-k", min=1)] = 4096,
    layouts: Annotated[str, Option(help="Of A and B: r for rows, c for columns.")] = "rc",
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, hip, ...")] = "cpu",
    threads: Annotated[int | None, Option(min=1, help="For anygemm and its peers alike.")] = None,
    solutions: Annotated[bool, Option("--solutions", help="Time every solution.")] = False,
    json_path: Annotated[
        Path, Option("--json", dir_okay=False, help="Where the figures go.")
    ] = Path("bench.json"),
) -> None:
    """Time anygemm beside the peers that are installed, and check each result."""
    device, json_path = device_name(device), json_path.expanduser()
    if json_path.exists() and not json_path.read_bytes().startswith(b'{\n "machine"'):
        raise ValueError(f"{json_path} holds something else; choose another place with --json")
    if threads:
        use_threads(threads)
    usual = "float32" if device == "cpu" else "bfloat16"
    workloads = [
        Workload(rows, n, k, activations or (usual if b in FORMATS else b), b, layouts)
        for b, rows in product(weights or ("mxfp4", "nvfp4", "mxfp6", "mxfp8"), m or (1, 16, 256))
    ]
    machine, results = describe_machine(device), []
    with console.status("") as status:
        for workload in workloads:
            status.update(str(workload))
            results.append(measure(workload, device, solutions))
    print_results(", ".join(f"{key} {value}" for key, value in machine.items()), results)
    report = {"machine": machine, "results": [result.as_json() for result in results]}
    json_path.write_text(json.dumps(report, indent=1) + "\n")
    console.print(f"Wrote {json_path}")
