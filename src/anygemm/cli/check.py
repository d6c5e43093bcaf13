"""`anygemm check`: runs the conformance suite on this computer's devices."""

from __future__ import annotations

import platform
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option

from anygemm import conformance
from anygemm.bench import describe_machine
from anygemm.cli.output import console
from anygemm.dispatch import device_name, gpus


def check(
    device: Annotated[
        list[str] | None, Option(help="Repeatable; by default, all that are here.")
    ] = None,
    full: Annotated[bool, Option("--full", help="The whole suite, on every solution.")] = False,
) -> None:
    """Run the conformance suite, and print a report to paste into a bug."""
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "ml_dtypes", "llvmlite"))
    console.print(
        f"Python {platform.python_version()}, {packages}, {platform.platform()}", soft_wrap=True
    )
    failures = 0
    for name in map(device_name, device or ["cpu", *gpus()]):
        try:
            facts = ", ".join(f"{key} {value}" for key, value in describe_machine(name).items())
        except (ValueError, RuntimeError) as error:
            console.print(f"{name}: cannot be used: {error}", soft_wrap=True)
            failures += 1
            continue
        console.print(f"{name}: {facts}", soft_wrap=True)
        cases, failed = conformance.cases(quick=not full), 0
        with console.status("") as status:
            for i, case in enumerate(cases):
                status.update(f"{i + 1} of {len(cases)}")
                faults = _faults(case, name, full)
                failed += bool(faults)
                for fault in faults[:3]:
                    console.print(f"  FAIL {case}: {fault}", soft_wrap=True)
        console.print(f"  {len(cases) - failed} of {len(cases)} cases passed")
        failures += failed
    raise Exit(1 if failures else 0)


def _faults(case: conformance.AnyCase, device: str, full: bool) -> list[str]:
    try:
        return conformance.check(case, device, None if full else 1, brief=not full)
    except RuntimeError as error:
        return [str(error)]
