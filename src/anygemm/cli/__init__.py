"""The `anygemm` command."""

import sys

import typer
from rich.console import Console

from anygemm.cli import bench, check, demo, kernels, models

app = typer.Typer(
    help="Exact, fast matrix multiplication for any number format.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    models.quantize,
    models.inspect,
    bench.bench,
    check.check,
    kernels.compile,
    kernels.layout,
):
    app.command()(command)

_EXTRAS = {
    "torch": "torch",
    "transformers": "transformers",
    "huggingface_hub": "models",
    "threadpoolctl": "bench",
    "matplotlib": "plot",
}


def main() -> None:
    try:
        app()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        _fail(f"this needs {package}: pip install 'anygemm[{_EXTRAS[package]}]'")
    except (ValueError, TypeError, OSError, RuntimeError, MemoryError) as error:
        _fail(str(error))


def _fail(message: str) -> None:
    errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    errors.print(f"error: {message}")
    sys.exit(1)
