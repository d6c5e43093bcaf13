"""Quantized layers for PyTorch models."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs torch: pip install 'anygemm[torch]'", name=error.name
    ) from None

from anygemm.torch.embedding import Embedding
from anygemm.torch.experts import Experts
from anygemm.torch.linear import Linear
from anygemm.torch.models import dequantize_, from_pretrained, quantize_
from anygemm.torch.sharding import ShardedLinear

__all__ = [
    "Embedding",
    "Experts",
    "Linear",
    "ShardedLinear",
    "dequantize_",
    "from_pretrained",
    "quantize_",
]
