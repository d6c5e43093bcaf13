"""Registers anygemm's quantizer with transformers. Import this before `from_pretrained`."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs transformers: pip install 'anygemm[transformers]'", name=error.name
    ) from None

from anygemm.transformers import pretrained, quantizer  # noqa: F401
from anygemm.transformers.config import AnygemmConfig

__all__ = ["AnygemmConfig"]
