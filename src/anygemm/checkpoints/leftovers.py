"""Tensors that no producer's reader claimed. Each is plain, harmless, or a reason to refuse."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence

from anygemm.checkpoints.layer import Layer, Tensors
from anygemm.checkpoints.stored import Stored, blaming
from anygemm.formats import dtypes

_INPUT_SCALES = r"input_(global_)?scale(_2)?|input_zero_point|activation_scale"
_ATTENTION_SCALES = r"(output|kv|[qkv]|prob|prob_output)_(scale|zero_point)|[kv]_bias"
HARMLESS = re.compile(rf"(^|\.|_proj_)({_INPUT_SCALES}|{_ATTENTION_SCALES})$")
"""Matches the scales for quantizing activations and the KV cache, which we do not apply."""

_PART_OF_A_SCHEME = re.compile(
    r"(^|[._])(weight_(packed|scale|global_scale|zero_point|g_idx|qdata)\w*|scale_inv|qweight|qzeros"
    r"|pre_quant_scale|svdquant\w*|input_rotation|quant_state.*|proj_(blocks|scales)|SCB)$"
)


def drop_activation_scales(layers: Sequence[Layer], tensors: Tensors) -> None:
    stems = {_stem(layer.name) for layer in layers}
    for name in list(tensors):
        if any(re.fullmatch(_INPUT_SCALES, part[1:]) for part in _suffixes(name, stems)):
            del tensors[name]


def check(layers: Sequence[Layer], tensors: Tensors, method: str | None) -> None:
    """Refuses any unclaimed tensor that would change a layer's meaning if it were ignored."""
    codes = {_stem(x.name) for x in tensors.values() if _may_be_codes(x)}
    stems = {_stem(layer.name) for layer in layers}
    for name, left in tensors.items():
        is_bare = left.dtype in dtypes.FP8 or (name.endswith(".weight") and _may_be_codes(left))
        is_unknown = (
            _PART_OF_A_SCHEME.search(name)
            or (method and is_bare)
            or any(map(_changes_its_layer, _suffixes(name, stems)))
            or any(map(_changes_its_layer, _suffixes(name, codes)))
        )
        # An embedding that we have packed may have a norm of its own, as Inkling's does.
        is_ours = method == "anygemm" and name.endswith("norm.weight")
        if not is_unknown or is_ours or HARMLESS.search(name):
            continue
        with blaming(left.file.path, name):
            if method or layers:
                scheme = f"the {method} scheme" if method else "its layer"
                raise ValueError(f"it does not fit {scheme}: a part is missing or unknown")
            raise ValueError(
                "it is quantized, but no config.json beside it has a quantization_config"
            )


def _stem(name: str) -> str:
    return name.removesuffix(".weight")


def _may_be_codes(stored: Stored) -> bool:
    is_weight = stored.name.endswith((".weight", "_proj"))
    is_byte = stored.dtype.itemsize == 1 and stored.dtype.kind != "b"
    return is_weight and (is_byte or stored.dtype.name == "uint32")  # MLX packs into words.


def _suffixes(name: str, stems: Container[str]) -> Iterator[str]:
    """Gives what follows each stem that `name` starts with, from the dot or underscore on."""
    cuts = (match.start() for match in re.finditer(r"[._]", name))
    return (name[cut:] for cut in cuts if name[:cut] in stems)


def _changes_its_layer(part: str) -> bool:
    if part.startswith("_"):
        # `q_proj_norm.weight` belongs to another module, but `down_proj_scale` to this layer.
        return "." not in part and re.search("scale|zero", part) is not None
    return part != ".weight" and not part.endswith("bias")
