"""Programmatic dependent launch (PDL): a kernel sets itself up while the one before it drains."""

from __future__ import annotations

from anygemm.backends.nvidia.ptx.sm80 import ptx
from anygemm.lang import current

__instructions__ = True

WAIT = ptx("griddepcontrol.wait", "griddepcontrol.wait;", needs="pdl")


def launch_dependents() -> None:
    """Lets the next kernel start. Its own `wait` still lasts until this one has ended."""
    if "pdl" in current().target.features:
        name = "griddepcontrol.launch_dependents"
        ptx(name, f"{name};", needs="pdl").issue()


def wait() -> None:
    """Waits for earlier kernels, as a thread must before it touches global memory."""
    if "pdl" in current().target.features:
        WAIT.issue()
