import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](*arguments)


def test_strided_gemm(device, capsys):
    run("strided_gemm", device)
    assert "PASS" in capsys.readouterr().out
