"""Systems that CI lacks, each with a stand-in for what it would say."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from test_cli import run

from anygemm import arrays, conformance
from anygemm.backends.cpu import chip
from anygemm.backends.cpu.threads import system
from anygemm.backends.gpu.vendor import Runtime
from anygemm.backends.nvidia import driver
from anygemm.lang import Kernel, i64, llvm, pointer_argument

WITHOUT_POSIX = """
import os, signal, sys, tempfile
import numpy as np, llvmlite.binding, typer, rich.progress, concurrent.futures.thread
for name in ("fork", "register_at_fork", "preadv", "sched_getaffinity"):
    delattr(os, name)
del signal.SIGHUP, signal.SIGQUIT
import anygemm as ag, anygemm.cli
with tempfile.TemporaryDirectory() as folder:
    ag.save(f"{folder}/w", {"w": ag.quantize(np.ones((32, 32)), "mxfp4")})
    assert (ag.gemm(np.ones(32), ag.load(f"{folder}/w")["w"]) == 32).all()
"""

FORKED_BEFORE_THE_IMPORT = """
import multiprocessing, torch
torch.set_num_threads(2), torch.randn(1 << 20).exp()
a = torch.ones(256, 256)
def child():
    import anygemm as ag
    ag.set_num_threads(2)
    assert (ag.gemm(a, a).numpy() == 256).all()
process = multiprocessing.get_context("fork").Process(target=child)
process.start(), process.join(60), process.kill()
assert process.exitcode == 0
"""


@pytest.mark.parametrize("script", [WITHOUT_POSIX, FORKED_BEFORE_THE_IMPORT], ids=["os", "fork"])
def test_in_a_fresh_process(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=180)


@pytest.mark.parametrize("core", ["neoverse-v1", "neoverse-v2", "neoverse-n2"])
def test_neoverse_gets_no_sve(core):
    with Kernel("sum", chip.neon("aarch64-unknown-linux-gnu", core, dots=True).target) as kernel:
        x = pointer_argument("x", i64)
        x.store(x.load(2) * (x + 2).load(2))  # only SVE multiplies vectors of 64 bits
    assert not re.search(r"\bz\d+\.", llvm.assembly(kernel))


@pytest.mark.parametrize(
    ("group", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_quota(group, files, count, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    texts = {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": group}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.usable_cpus(tmp_path) == count


def test_an_old_driver_does_not_end_the_check(monkeypatch):
    def answering(value):
        return lambda result: setattr(result._obj, "value", value)

    library = SimpleNamespace(cuDeviceGetCount=answering(8), cuDriverGetVersion=answering(11080))
    monkeypatch.setattr(driver, "_runtime", lambda: Runtime(library, None))
    monkeypatch.setattr(conformance, "cases", lambda quick: [])
    report = run("check", "--device", "cuda:7", "--device", "cpu", status=1)
    assert "CUDA 11.8, and anygemm needs R525" in report and "0 of 0 cases passed" in report


def test_cupy_and_jax_on_rocm(monkeypatch):
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(is_hip=True)))
    gpu = SimpleNamespace(client=SimpleNamespace(platform_version="PJRT C API\nrocm 70125"))
    jax = SimpleNamespace(devices=lambda kind: [gpu], default_backend=lambda: "gpu")
    monkeypatch.setitem(sys.modules, "cupy", cupy), monkeypatch.setitem(sys.modules, "jax", jax)
    for library in (arrays.CUPY, arrays.JAX):
        assert library.reaches("hip:0") and not library.reaches("cuda:0")
    held = {"data": SimpleNamespace(ptr=256), "device": SimpleNamespace(id=1)}
    array = SimpleNamespace(**held, dtype=np.dtype("f"), shape=(1,), strides=(4,))
    assert arrays.CUPY.view(array).spec.device == "hip:1"
