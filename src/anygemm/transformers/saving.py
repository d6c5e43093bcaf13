"""Records a model's packed layers in its configs, and removes that record again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from anygemm.formats import Format
from anygemm.torch.linear import Linear
from anygemm.torch.packed import PackedLayer
from anygemm.transformers.config import AnygemmConfig, is_ours


def packed_layers(model: Any) -> dict[str, PackedLayer]:
    return {name: x for name, x in model.named_modules() if isinstance(x, PackedLayer)}


def configs(config: Any) -> Iterator[Any]:
    """Yields a config and those of its towers, any of which a user may load alone."""
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from configs(part)


def record_scheme(model: Any) -> None:
    layers, output = _linear_layers(model), model.get_output_embeddings()
    scheme = AnygemmConfig(activations=_shared([x.activations for x in layers.values()]))
    packed = packed_layers(model).values()
    heads = [x for x in packed if x is output or not isinstance(x, Linear)]
    scheme.format = _shared([x.weight.format for x in packed if x not in heads])
    scheme.head = _shared([x.weight.format for x in heads])
    if not scheme.activations:
        rounded = {name: x.activations for name, x in layers.items() if x.activations}
        scheme.activations_by_layer = {_inner(model, name): x for name, x in rounded.items()}
    for config in configs(model.config):
        config.quantization_config = scheme if config is model.config else scheme.to_dict()


def restore_activations(model: Any, scheme: AnygemmConfig) -> None:
    for name, layer in _linear_layers(model).items() if scheme.activations_by_layer else ():
        layer.activations = scheme.activations_by_layer.get(_inner(model, name))


def forget_scheme(config: Any) -> None:
    for each in configs(config):
        if is_ours(getattr(each, "quantization_config", None)):
            del each.quantization_config


def _linear_layers(model: Any) -> dict[str, Linear]:
    return {name: x for name, x in packed_layers(model).items() if isinstance(x, Linear)}


def _shared(formats: list[Format | None]) -> Format | None:
    return formats[0] if len(set(formats)) == 1 else None


def _inner(model: Any, name: str) -> str:
    """Strips the base model's prefix, so that a name is the same under any head."""
    return name.removeprefix(f"{model.base_model_prefix}.")
