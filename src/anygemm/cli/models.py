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
from anygemm.dispatch import device_name
from anygemm.formats import FORMATS, as_format, packed_length

BAR_WIDTH = 30


def quantize(
    model: Annotated[str, Argument(help="A Hugging Face model's folder, file or name.")],
    out: Annotated[Path, Argument(help="The new folder.")],
    format: Annotated[str, Option(help=f"One of {', '.join(FORMATS)}.")] = "mxfp6",
    rule: Annotated[
        str | None, Option(help="For the scales: mse, or in MX formats floor, even, ceil or rceil.")
    ] = None,
    head: Annotated[
        str | None, Option(help="A format for the output layer and the embedding, as int8_row.")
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
    chosen, of_head = as_format(format), as_format(head) if head else None
    source = model_path(model)
    conversion = Conversion(source, out, chosen, rule, skip or (), layout, _select, of_head)
    with _exiting_on_signals(), Progress(console=console) as progress:
        task = progress.add_task(f"Quantizing to {format}", total=conversion.total_bytes)
        conversion.run(lambda count: progress.advance(task, count))
    written = sum(file.stat().st_size for file in conversion.target.glob("*.safetensors"))
    layout = "compressed-tensors" if conversion.is_compressed_tensors else "anygemm"
    heads = f" and the head in {head}" if head else ""
    console.print(
        f"Wrote {out}: {len(conversion.chosen)} layers in {format}{heads}, in the {layout} layout; "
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
    text: Annotated[
        Path | None,
        Option(dir_okay=False, help="A UTF-8 text, on which to measure perplexity and KL."),
    ] = None,
    window: Annotated[int, Option(min=2, help="Tokens of the text to run at a time.")] = 512,
    device: Annotated[str, Option(help="Where to run it: cpu, cuda, cuda:1, hip, ...")] = "cpu",
    dtype: Annotated[str, Option(help="The type of what is not quantized, to run it.")] = "float32",
) -> None:
    """Show each layer's format and size; given the original, its error too."""
    plot = plot and plot.expanduser()
    if text and not original:
        raise ValueError("--text needs --original, since it compares the two models")
    if plot and not original:
        raise ValueError("--plot needs --original, since it draws each layer's error")
    if plot and plot.exists():
        raise FileExistsError(f"{plot} exists already; choose another place")
    for package in ["matplotlib"] * bool(plot) + ["transformers", "torch"] * bool(text):
        importlib.import_module(package)  # If it is missing, fail before the slow work.
    words = _read_text(text.expanduser()) if text else ""
    paths = [model_path(name) for name in (path, original) if name]
    checkpoint = load(paths[0])
    errors = _errors(checkpoint, load(paths[1])) if original else {}
    # A GGUF file and a folder name their layers differently, but they can still be run.
    if original and not errors and (plot or not text):
        raise ValueError(f"{paths[0]} has no quantized layer that {paths[1]} has too")
    _print_layers(path, checkpoint, errors)
    if plot:
        _plot(errors, plot)
        console.print(f"Wrote {plot}")
    if text:
        from anygemm.cli.perplexity import compare

        found = compare(paths[0], paths[1], words, window, device_name(device), dtype)
        console.print(
            f"On {found.tokens:,} tokens of {text}, in windows of {found.window}:\n"
            f"Perplexity: {found.perplexity:.4f}, against {found.original_perplexity:.4f}\n"
            f"KL divergence from the original: {found.kl_divergence:.6f} nats a token\n"
            f"Same most likely token: {found.agreement:.2%}",
            soft_wrap=True,
        )


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _print_layers(title: str, checkpoint: Checkpoint, errors: dict[str, _Error]) -> None:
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
    print_table(title, header, rows, text_columns=2)
    by_kind = ", ".join(f"{size(n)} in {kind}" for kind, n in totals.most_common())
    console.print(f"{size(totals.total())}: {by_kind}")
    if errors:
        pooled = _Error(*map(sum, zip(*errors.values(), strict=True)))
        console.print(f"Pooled SQNR of {len(errors)} layers: {pooled.decibels:.2f} dB")


def _printable(name: str) -> str:
    """Escapes a name from a file, so that its control characters cannot steer the terminal."""
    return name if name.isprintable() else repr(name)


def _bytes(entry: Layer | Stored) -> int:
    if isinstance(entry, Stored):
        return entry.nbytes
    planes = entry.format.planes
    return sum(packed_length(math.prod(x.shape(entry.shape)), x.bits) for x in planes)


def _errors(checkpoint: Checkpoint, original: Checkpoint) -> dict[str, _Error]:
    errors = {}
    for name in [name for name, x in checkpoint.entries.items() if isinstance(x, Layer)]:
        if twin := next((x for x in (name, name.removesuffix(".weight")) if x in original), None):
            errors[name] = _compare(name, _values(checkpoint[name]), _values(original[twin]))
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
