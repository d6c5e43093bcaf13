"""An array in a file, which is read only when it is asked for."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays import Shape
from anygemm.formats.dtypes import DType

MAX_HEADER_BYTES = 64 << 20
"""The largest file header, config or index that is read."""
MAX_TENSORS = 1_000_000
MAX_NAME_LENGTH = 512


class File:
    """A file that stays open, so that reads match its header even if the path is replaced.

    A file that is rewritten in place is refused from then on.
    """

    def __init__(self, path: Path) -> None:
        regular_size(path)  # This refuses a pipe, which would block when opened.
        self.path, self._file = path, path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp, self._seeking = self._current_stamp(), threading.Lock()
        self.size = self._stamp[0]

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self.path} is open for reading; copy dict(checkpoint) instead")

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        self.check_holds(offset, count)
        data, done = np.empty(count, np.uint8), 0
        while done < count and (got := self._read_into(data[done:].data, offset + done)):
            done += got
        if done < count or self._current_stamp() != self._stamp:
            raise ValueError("the file changed after it was opened; load it again")
        return data

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        # Forked processes share a file's position, so avoid it. Windows has no fork or preadv.
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def check_holds(self, offset: int, count: int) -> None:
        if offset + count > self.size:
            raise ValueError(f"the file is truncated: it has {self.size} of {offset + count} bytes")


class Stored(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    file: File
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        return self.file.read(self.offset, self.nbytes).view(self.dtype).reshape(self.shape)


class Unreadable(NamedTuple):
    """A tensor of an unsupported type. The other tensors of its file can still be read."""

    name: str
    file: File
    cause: str


def regular_size(path: Path) -> int:
    size = path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a regular file")
    return size


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{what} is {count:,}, over the limit of {limit:,}")


class CheckpointError(ValueError):
    """An error in a checkpoint's contents, with a message that names the file."""


@contextmanager
def blaming(path: Path, name: str = "") -> Iterator[None]:
    """Turns the errors that malformed contents cause into a `CheckpointError` for that file."""
    place = f"{path}: {name}" if name else str(path)
    try:
        yield
    except CheckpointError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{place}: {error} is missing") from None
    except ValueError as error:
        raise CheckpointError(f"{place}: {error}") from None
    except (TypeError, AttributeError, IndexError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{place}: a field has the wrong form ({error})") from None
