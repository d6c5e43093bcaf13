"""vLLM's entry point to anygemm. The plug-in itself is `anygemm.vllm`.

Every vLLM process loads every installed plug-in. Importing anygemm loads LLVM, so this module lies
outside that package, and imports it only under `--quantization anygemm`.
"""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

NAME = "anygemm"
VERSIONS = ("0.36",)
"""The releases of vLLM that are tested. Its layers and loaders change from one to the next."""


def register() -> None:
    register_quantization_config(NAME)(AnygemmConfig)


class AnygemmConfig(QuantizationConfig):  # type: ignore[misc]
    """It holds no scheme, since `anygemm.load` finds each layer's format as the weights load."""

    def __init__(self) -> None:
        super().__init__()
        if ".".join(vllm.__version__.split(".")[:2]) not in VERSIONS:
            raise ValueError(
                f"anygemm works with vLLM {', '.join(VERSIONS)}, but this is {vllm.__version__}"
            )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AnygemmConfig:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """gpt-oss picks its loader by the producer's name, but will be given dense names."""
        if isinstance(scheme := getattr(hf_config, "quantization_config", None), dict):
            scheme["quant_method"] = NAME

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from anygemm.vllm import method_for

        return method_for(layer, prefix)
