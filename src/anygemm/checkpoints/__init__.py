"""Reads any producer's checkpoint, and writes our own."""

from anygemm.checkpoints.reading import Checkpoint, load
from anygemm.checkpoints.writing import save

__all__ = ["Checkpoint", "load", "save"]
