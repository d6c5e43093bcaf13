"""Tensors with no values, which note what vLLM's loaders copy where.

A stand-in is a view of a `Whole`: a `Source` in the checkpoint, or a layer's `Target`. Narrowing,
splitting and transposing change only its offset and strides, and those tell `copy_` which rows and
columns are meant. Anything else needs values, so the whole becomes dense, and is still right.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anygemm.arrays import Shape
from anygemm.tensor import QuantizedTensor

aten = torch.ops.aten


@dataclass(eq=False)
class Whole:
    """A contiguous [N, K] or [E, N, K], which has no values until they are needed."""

    name: str
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    values: Tensor | None = field(default=None, init=False)

    def stand_in(self) -> StandIn:
        return StandIn(self, torch.empty(self.shape, dtype=self.dtype, device="meta"))

    def dense(self) -> Tensor:
        if self.values is None:
            self.values = self._make_values()
        return self.values

    def _make_values(self) -> Tensor:
        raise NotImplementedError


@dataclass(eq=False)
class Source(Whole):
    """A weight of the checkpoint, which is quantized there or will be as it is read."""

    packed: Callable[[], QuantizedTensor]
    plain: Callable[[], Tensor]

    def _make_values(self) -> Tensor:
        return self.plain()


class Window(NamedTuple):
    """A rectangle in one matrix of a whole."""

    matrix: int
    rows: range
    columns: range

    def within(self, whole: Any) -> Any:
        matrix = whole[self.matrix] if whole.ndim == 3 else whole
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


class Piece(NamedTuple):
    source: Source
    window: Window


@dataclass(eq=False)
class Target(Whole):
    """This rank's weight for one layer."""

    pieces: dict[Window, Piece] = field(default_factory=dict)

    def parameter(self) -> nn.Parameter:
        return nn.Parameter(self.stand_in(), requires_grad=False)

    def release(self) -> None:
        """vLLM keeps a record of each parameter, which must not keep files or values alive."""
        self.pieces, self.values = {}, None

    def _make_values(self) -> Tensor:
        # The NaNs that are left will show what the checkpoint lacked.
        values = torch.full(self.shape, math.nan, dtype=self.dtype, device=self.device)
        # Sources are read afresh, since a loader may have changed their values after the copy.
        read = lru_cache(2)(lambda source: source.plain())
        for place, (source, window) in self.pieces.items():
            place.within(values).copy_(window.within(read(source)))
        self.pieces.clear()
        return values


class StandIn(Tensor):  # type: ignore[misc]
    whole: Whole
    outline: Tensor
    """The same view on the meta device, where PyTorch works out offsets and strides."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, whole: Whole, outline: Tensor) -> StandIn:
        geometry = outline.shape, outline.stride(), outline.storage_offset()
        self: StandIn = Tensor._make_wrapper_subclass(
            cls, *geometry, dtype=outline.dtype, device=whole.device
        )
        self.whole, self.outline = whole, outline
        return self

    def __repr__(self) -> str:
        return f"<stand-in of {tuple(self.shape)} for {self.whole.name}>"

    def untyped_storage(self) -> torch.UntypedStorage:
        """vLLM notes every parameter's address."""
        return torch.UntypedStorage(0, device=self.device)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, arguments: tuple[Any, ...], options: Any = None
    ) -> Any:
        first, options = arguments[0], options or {}
        if operator is aten.copy_.default and _note_copy(*arguments[:2]):
            return first
        if isinstance(first, cls):
            whole, outline = first.whole, first.outline
            if operator is aten._to_copy.default and str(options.get("device")) == "meta":
                return operator(outline, **options)
            if operator is aten.clone.default and _is_unread(first, Source):
                return cls(copy.copy(whole), outline)
            if operator is aten._unsafe_view.default or _keeps_elements(operator):
                try:
                    views = operator(outline, *arguments[1:], **options)
                except RuntimeError:
                    # A clone keeps its original's strides, which may not allow this view.
                    return operator(first._with_values().contiguous(), *arguments[1:], **options)
                return tree_map_only(Tensor, lambda view: cls(whole, view), views)
        arguments, options = tree_map_only(cls, cls._with_values, (arguments, options))
        return operator(*arguments, **options)

    def _with_values(self) -> Tensor:
        return self.whole.dense().as_strided(self.shape, self.stride(), self.storage_offset())

    def _windows(self) -> list[Window]:
        """Gives a window for each matrix, or none if this view is not made of rectangles."""
        height, width = self.whole.shape[-2:]
        if self.ndim not in (2, 3) or self.stride()[-2:] != (width, 1):
            return []
        windows = []
        for matrix in self.outline if self.ndim == 3 else [self.outline]:
            number, offset = divmod(matrix.storage_offset(), height * width)
            (row, column), (rows, columns) = divmod(offset, width), matrix.shape
            if row + rows > height or column + columns > width:
                return []
            windows.append(Window(number, range(row, row + rows), range(column, column + columns)))
        return windows


def _keeps_elements(operator: Any) -> bool:
    """Whether it gives a view of the same elements."""
    return operator.is_view and operator is not aten.view.dtype


def _is_unread(x: Any, kind: type[Whole]) -> bool:
    return isinstance(x, StandIn) and isinstance(x.whole, kind) and x.whole.values is None


def _note_copy(target: Any, source: Any) -> bool:
    """Gives False if this copy needs values."""
    if not (_is_unread(target, Target) and _is_unread(source, Source)):
        return False
    places, windows = target._windows(), source._windows()
    if places and not windows and source.mT._windows():
        raise ValueError(f"{source.whole.name} is not oriented as {target.whole.name} needs")
    if target.shape != source.shape or not (places and windows):
        return False
    for place, window in zip(places, windows, strict=True):
        target.whole.pieces[place] = Piece(source.whole, window)
    return True
