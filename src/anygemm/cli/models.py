"""`anygemm quantize` and `anygemm inspect`: convert a checkpoint, and report on one."""

from __future__ import annotations

import importlib.util
import math
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from rich.progress import Progress
from typer import Argument, Option

from anygemm.checkpoints import Checkpoint, load, selection
from anygemm.checkpoints.converting import Conversion, dense_entries
from anygemm.checkpoints.folders import model_path
from anygemm.checkpoints.layer import Layer
from anygemm.checkpoints.stored import Stored
from anygemm.cli.output import console, print_table, size
from anygemm.formats import FORMATS, as_format, packed_length

BAR_WIDTH = 30


def quantize(
    model: Annotated[str, Argument(help="A Hugging Face model's folder, file or name.")],
    out: Annotated[Path, Argument(help="The new folder.")],
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")] = "mxfp6",
    rule: Annotated[
        str | None, Option(help="For the scales: mse, or floor, even, ceil or rceil.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(help="Layers to leave as they are, such as down_proj or 'layers.0.*'; repeatable."),
    ] = None,
    layout: Annotated[
        str | None,
        Option(
            help="compressed-tensors or anygemm. By default the first, if transformers reads it."
        ),
    ] = None,
) -> None:
    """Quantize a model's linear layers, a tensor at a time."""
    chosen = as_format(format)
    conversion = Conversion(model_path(model), out, chosen, rule, skip or (), layout, _select)
    with _exiting_on_signals(), Progress(console=console) as progress:
        task = progress.add_task(f"Quantizing to {format}", total=conversion.total_bytes)
        conversion.run(lambda count: progress.advance(task, count))
    written = sum(file.stat().st_size for file in conversion.target.glob("*.safetensors"))
    layout = "compressed-tensors" if conversion.is_compressed_tensors else "anygemm"
    console.print(
        f"Wrote {out}: {len(conversion.chosen)} layers in {format}, in the {layout} layout; "
        f"{size(conversion.total_bytes)} became {size(written)}.",
        soft_wrap=True,
    )
    if not conversion.is_compressed_tensors:
        because = f", since {conversion.reason}" * bool(conversion.reason)
        console.print(
            f"Only anygemm reads it{because}. Load it with anygemm.torch.from_pretrained, "
            "or import anygemm.transformers first.",
            soft_wrap=True,
        )
    elif chosen.scale_dtype == np.uint8:
        console.print("Without anygemm, transformers runs this format only with dtype='bfloat16'.")
    if conversion.not_copied:
        names = ", ".join(map(_printable, conversion.not_copied))
        console.print(
            f"Not copied, as links or other copies of the weights: {names}", soft_wrap=True
        )
    if ragged := sorted(conversion.ragged):
        console.print(
            f"{len(ragged)} layers, such as {ragged[0]}, stay as they were: "
            f"that layout needs whole blocks of {chosen.block_length}.",
            soft_wrap=True,
        )


def _select(
    checkpoint: Checkpoint, config: dict[str, Any], skip: Sequence[str]
) -> selection.Selection:
    """Chooses the layers by name, or asks transformers for the modules if names do not suffice."""
    tensors = dense_entries(checkpoint)
    if selection.names_tell_all(tensors, config):
        return selection.by_names(tensors, config, skip)
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        cause = "checking its modules for compressed-tensors needs 'anygemm[transformers]'"
        return replace(selection.by_names(tensors, config, skip), misread=cause)
    from anygemm.transformers.selection import by_architecture

    return by_architecture(checkpoint, skip) or selection.by_names(tensors, config, skip)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Makes a kill or a closed terminal clean up as Ctrl-C does, unless the signal is ignored."""
    numbers = [getattr(signal, x) for x in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, x)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]

    def leave(received: int, frame: object) -> None:
        for number in numbers:  # A second signal must not interrupt the clean-up.
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + received)

    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


class _Error(NamedTuple):
    signal: float
    noise: float

    @property
    def decibels(self) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.divide(self.signal, self.noise) if self.noise else math.inf
            return float(10 * np.log10(ratio))

    @property
    def relative(self) -> float:
        return float(10 ** (-self.decibels / 20))


def inspect(
    path: Annotated[str, Argument(help="A checkpoint's file or folder, or a model's name.")],
    original: Annotated[str | None, Option(help="The model before it was quantized.")] = None,
    plot: Annotated[
        Path | None, Option(dir_okay=False, help="A new image of the errors, such as errors.png.")
    ] = None,
) -> None:
    """Show each layer's format and size; given the original, its error too."""
    plot = plot and plot.expanduser()
    if plot and not original:
        raise ValueError("--plot needs --original, since it draws each layer's error")
    if plot and plot.exists():
        raise FileExistsError(f"{plot} exists already; choose another place")
    if plot:
        importlib.import_module("matplotlib")  # If it is missing, fail before the slow work.
    checkpoint = load(model_path(path))
    errors = _errors(checkpoint, load(model_path(original))) if original else {}
    worst = max((x.relative for x in errors.values() if 0 < x.relative < math.inf), default=1)
    rows, totals = [], Counter[str]()
    for name, entry in checkpoint.entries.items():
        if not isinstance(entry, Layer | Stored):
            rows.append([_printable(name), "unsupported"])
            continue
        kind, count = str(entry.format if isinstance(entry, Layer) else entry.dtype), _bytes(entry)
        totals[kind] += count
        bits = 8 * count / max(math.prod(entry.shape), 1)
        rows.append(
            [_printable(name), kind, " x ".join(map(str, entry.shape)), size(count), f"{bits:.2f}"]
        )
        if error := errors.get(name):
            bar = "#" * round(BAR_WIDTH * min(1, error.relative / worst))
            rows[-1] += [f"{error.decibels:.2f} dB", f"{error.relative:.2%} {bar:<{BAR_WIDTH}}."]
    header = ["tensor", "format", "shape", "size", "bits each"]
    header += ["SQNR", "RMS error"] * bool(errors)
    print_table(path, header, rows, text_columns=2)
    by_kind = ", ".join(f"{size(n)} in {kind}" for kind, n in totals.most_common())
    console.print(f"{size(totals.total())}: {by_kind}")
    if errors:
        pooled = _Error(*map(sum, zip(*errors.values(), strict=True)))
        console.print(f"Pooled SQNR of {len(errors)} layers: {pooled.decibels:.2f} dB")
    if plot:
        _plot(errors, plot)
        console.print(f"Wrote {plot}")


def _printable(name: str) -> str:
    """Escapes a name from a file, so that its control characters cannot steer the terminal."""
    return name if name.isprintable() else repr(name)


def _bytes(entry: Layer | Stored) -> int:
    if isinstance(entry, Stored):
        return entry.nbytes
    format, shape = entry.format, entry.shape
    scales = math.prod(format.scales_shape(shape)) * format.scale_dtype.itemsize
    return packed_length(math.prod(shape), format.element.bits) + scales


def _errors(checkpoint: Checkpoint, original: Checkpoint) -> dict[str, _Error]:
    errors = {}
    for name in [name for name, x in checkpoint.entries.items() if isinstance(x, Layer)]:
        if twin := next((x for x in (name, name.removesuffix(".weight")) if x in original), None):
            errors[name] = _compare(name, _values(checkpoint[name]), _values(original[twin]))
    if not errors:
        raise ValueError(f"{checkpoint.path} has no quantized layer that {original.path} has too")
    return errors


def _compare(name: str, kept: Any, exact: Any) -> _Error:
    """Measures a layer's error. The original may be transposed; if square, the best fit counts."""
    ways = [x for x in (exact, exact.T if exact.ndim < 3 else exact.mT) if x.shape == kept.shape]
    if not ways:
        raise ValueError(f"{name} is {kept.shape}, but the original's is {exact.shape}")
    noise = min(np.square(x - kept).sum(dtype=np.float64) for x in ways)
    return _Error(float(np.square(exact).sum(dtype=np.float64)), float(noise))


def _values(tensor: Any) -> Any:
    return tensor.astype(np.float32) if isinstance(tensor, np.ndarray) else tensor.dequantize()


def _plot(errors: dict[str, _Error], path: Path) -> None:
    from matplotlib.figure import Figure

    kinds: dict[str, list[tuple[int, float]]] = {}
    for position, (name, error) in enumerate(errors.items()):
        kind = name.removesuffix(".weight").rpartition(".")[2]
        kinds.setdefault(kind, []).append((position, error.decibels))
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="quantized layer, in order", ylabel="SQNR (dB)")
    lines = [axes.plot(*zip(*points, strict=True), ".-")[0] for points in kinds.values()]
    legend = figure.legend(lines, list(map(_printable, kinds)), loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
