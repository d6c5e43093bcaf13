import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from anygemm import conformance
from anygemm.bench import Workload, measure
from anygemm.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    for name in ("SETTLE_SECONDS", "CPU_ROUND_SECONDS"):
        monkeypatch.setattr(sys.modules["anygemm.bench.race"], name, 0)


def test_bench_times_every_solution(tmp_path, device):
    path = tmp_path / "figures.json"
    output = run(
        "bench",
        "-b",
        "mxfp4",
        "-m",
        2,
        "-n",
        64,
        "-k",
        256,
        "--solutions",
        "--json",
        path,
        "--device",
        device,
    )
    (result,) = json.loads(path.read_text())["results"]
    assert "anygemm few_rows" in output and any("split" in name for name in result["timings"])
    assert all(
        timing["seconds"] > 0 and timing["error"] < 0.01 for timing in result["timings"].values()
    )


def test_bench_refuses_a_wrong_result(monkeypatch):
    monkeypatch.setattr("anygemm.gemm", lambda a, b, c, **options: a @ b * np.float32(1.001))
    with pytest.raises(AssertionError, match="wrong result"):
        measure(Workload(8, 8, 8), "cpu")


def test_bench_leaves_other_files_alone(tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    with pytest.raises(ValueError, match="holds something else"):
        run("bench", "--json", path)
    assert path.read_text() == "{}"


def test_demo_on_a_folder(tmp_path, device):
    weights = np.random.default_rng(0).standard_normal((96, 160)).astype(ml_dtypes.bfloat16)
    (folder := tmp_path / "[red]model").mkdir()
    save_file({"up.weight": weights, "norm.weight": weights[0]}, folder / "model.safetensors")
    output = run("demo", "--model", folder, "--device", device)
    assert all(
        word in output for word in ("[red]model", "mxfp6", "int4", "dB", "960 x 1024 x 1024")
    )


def test_check_reports_failures(monkeypatch):
    monkeypatch.setattr(
        conformance, "cases", lambda quick: [conformance.Case("float32", "float32", ((3, 4, 5),))]
    )
    assert "1 of 1 cases passed" in run("check", "--device", "cpu")
    monkeypatch.setattr(conformance, "check", lambda *given, brief: ["D[0] is 1"])
    assert "FAIL float32*float32 3x4x5: D[0] is 1" in run("check", "--device", "cpu", status=1)


def test_compile(tmp_path):
    output = run("compile", "--target", "gfx950", "-a", "mxfp6", "-b", "mxfp6", "--out", tmp_path)
    assert "102400" in output and "waves per SIMD" in output
    assert "v_mfma_scale" in next(tmp_path.glob("*.s")).read_text()
    assert next(tmp_path.glob("*.hsaco")).read_bytes().startswith(b"\x7fELF")


def test_bench_and_compile_take_integers(tmp_path):
    sizes = "-b", "int4_zp", "-m", 2, "-n", 64, "-k", 256
    assert "float32 x int4_zp" in run("bench", *sizes, "--json", tmp_path / "figures.json")
    assert "int4_zp" in run("compile", "--target", "sm_90", *sizes, "--out", tmp_path)
    assert "mma.sync" in next(tmp_path.glob("*.ptx")).read_text()


def test_layout():
    assert "v_wmma_f32_16x16x32_bf16" in run("layout")
    drawing = run("layout", "v_mfma_scale_f32_16x16x128_f8f6f4", "-a", "e2m3", "-b", "e4m3")
    rows = [line.split() for line in drawing.splitlines()]
    assert ["1", "1:0-31", "17:0-31", "33:0-31", "49:0-31"] in rows
    assert [
        "0",
        *(f"{lane}:{slots}" for slots in ("0-15", "16-31") for lane in (0, 16, 32, 48)),
    ] in rows


def test_an_error_is_one_line():
    command = [sys.executable, "-m", "anygemm", "compile", "--target", "gfx803"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (
        done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
    )
