"""The config that transformers takes as `quantization_config=`, and saves in config.json."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from transformers.quantizers import auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from anygemm.checkpoints import native
from anygemm.formats import FORMATS, Format, as_format, blocks
from anygemm.formats.format import as_json, from_json

METHOD = "anygemm"


@auto.register_quantization_config(METHOD)
class AnygemmConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Quantizes the layers that `anygemm.torch.quantize_` would, as they are read.

    With no format and no head, only the layers that the checkpoint has quantized are packed.
    """

    head: Format | None = None
    """The format of the output layer and the embedding. Older pickles lack it."""
    needs_every_weight = False
    """Whether to refuse missing weights, which transformers would initialize at random."""

    def __init__(
        self,
        format: str | Format | None = None,
        *,
        rule: str | None = None,
        activations: str | Format | None = None,
        head: str | Format | None = None,
        skip: str | Sequence[str] = (),
    ) -> None:
        self.quant_method = METHOD
        self.format = as_format(format) if format else None
        self.activations = as_format(activations) if activations else None
        self.head = as_format(head) if head else None
        self.rule, self.skip = rule, [skip] if isinstance(skip, str) else list(skip)
        self.activations_by_layer: dict[str, Format] = {}
        """Each layer's activation format, for a saved model whose layers differ in that."""
        if self.format:
            blocks.check_rule(self.format, rule)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnygemmConfig) and vars(self) == vars(other)

    def to_dict(self) -> dict[str, Any]:
        fields = {"format": _to_json(self.format), "activations": _to_json(self.activations)}
        fields |= {"rule": self.rule, "head": _to_json(self.head), "skip": self.skip}
        by_layer = {k: _to_json(x) for k, x in self.activations_by_layer.items()}
        fields["activations_by_layer"] = by_layer
        return native.CONFIG | {name: value for name, value in fields.items() if value}

    @classmethod
    def from_dict(
        cls, fields: dict[str, Any], return_unused_kwargs: bool = False, **others: Any
    ) -> Any:
        format, activations, head = (
            _from_json(fields.get(name)) for name in ("format", "activations", "head")
        )
        made = cls(rule=fields.get("rule"), activations=activations, skip=fields.get("skip", ()))
        # A saved model may be in a format that can be held but not quantized to, such as Q4_K.
        made.format = as_format(format) if format else None
        made.head = as_format(head) if head else None
        by_layer = fields.get("activations_by_layer", {})
        made.activations_by_layer = {name: as_format(_from_json(x)) for name, x in by_layer.items()}
        return (made, others) if return_unused_kwargs else made


def is_ours(fields: Any) -> bool:
    if not isinstance(fields, dict):
        return isinstance(fields, AnygemmConfig)
    return native.CONFIG.items() <= fields.items() or fields.get("quant_method") == METHOD


def _to_json(format: Format | None) -> Any:
    if format is None or FORMATS.get(format.name) == format:
        return format and format.name
    return as_json(format)


def _from_json(field: Any) -> Any:
    return from_json(field) if isinstance(field, list) else field


def _naming_our_method(function: Callable[[dict[str, Any]], Any]) -> Any:
    def wrapper(fields: dict[str, Any]) -> Any:
        fields = fields.to_dict() if isinstance(fields, AnygemmConfig) else fields
        return function({**fields, "quant_method": METHOD} if is_ours(fields) else fields)

    return staticmethod(wrapper)


# Given a `quant_method` that it does not know, transformers goes on with random weights. So our
# folders name none, which it refuses, and only a process that has come here fills it in.
auto.AutoHfQuantizer.supports_quant_method = _naming_our_method(
    auto.AutoHfQuantizer.supports_quant_method
)
auto.AutoQuantizationConfig.from_dict = _naming_our_method(auto.AutoQuantizationConfig.from_dict)
