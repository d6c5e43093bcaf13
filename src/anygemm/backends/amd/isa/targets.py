"""What each AMD generation has. LLVM aborts the process if it is asked for anything else."""

from __future__ import annotations

from anygemm.lang import Target

_CDNA = {"gfx9", "mfma", "dot2", "buffer add", "loads to LDS"}
_FEATURES = {
    "gfx90a": _CDNA | {"first int8 mfma"},
    "gfx942": _CDNA | {"int8 mfma", "FNUZ mfma", "sc1"},
    "gfx950": _CDNA | {"int8 mfma", "OCP mfma", "gfx950", "bf16", "sc1"},
    "gfx1030": {"gfx10", "dpp8", "dot2", "loads to LDS"},
    "gfx1100": {"gfx11", "dpp8", "dot2", "buffer add"},
    "gfx1201": {"gfx12", "dpp8", "dot2", "buffer add"},
    "gfx1250": {"gfx1250", "dpp8", "buffer add", "bf16"},
}
TARGETS = tuple(_FEATURES)

_SIBLINGS = {
    "gfx1030": ("gfx1031", "gfx1032", "gfx1033", "gfx1034", "gfx1035", "gfx1036"),
    "gfx1100": ("gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"),
    "gfx1201": ("gfx1200",),
}
"""The other chips that have each target's instructions."""


def family(name: str) -> str:
    found = next((known for known, others in _SIBLINGS.items() if name in others), name)
    if found not in _FEATURES:
        raise ValueError(f"anygemm has no kernels for {name}; it knows {', '.join(TARGETS)}")
    return found


def target(name: str) -> Target:
    features = frozenset(_FEATURES[family(name)] | {"f16", "buffers"})
    return Target("amdgcn-amd-amdhsa", name, "", features, 64 if "gfx9" in features else 32)
