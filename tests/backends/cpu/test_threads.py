"""The CPU's thread pool."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm as ag


@pytest.fixture(autouse=True)
def four_threads():
    before = ag.get_num_threads()
    ag.set_num_threads(4)
    yield
    ag.set_num_threads(before)


def python(script, **environment):
    """In a process of its own, which must end by itself."""
    command = [sys.executable, "-c", f"import numpy as np, anygemm as ag\n{script}"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=180, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_eight_callers(device):
    def work(t):
        a, b = np.full((96, 4096), t, np.float32), np.ones((4096, 80), np.float32)
        a, b = np.asfortranarray(a) if t & 1 else a, np.asfortranarray(b) if t & 2 else b
        return all((ag.gemm(a, b, device=device) == 4096 * t).all() for _ in range(20))

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(work, range(8)))


@pytest.mark.parametrize("rows", [1, 300])
def test_same_bits_on_any_number_of_threads(rows):
    x = np.random.default_rng(0).standard_normal((1000, 1500), np.float32)
    w = ag.quantize(x, "mxfp4")
    for a, b in ((x[:rows], x.T), (x[:rows], w.T), (w[:rows], w.T)):
        results = set()
        for count in (1, 3, 64):
            ag.set_num_threads(count)
            results.add(ag.gemm(a, b).tobytes())
        assert len(results) == 1


@pytest.mark.parametrize(
    ("m", "format"), [(1, "mxfp4"), (16, "mxfp4"), (1024, "mxfp4"), (1024, None)]
)
def test_work_would_fill_64_cores(m, format):
    ag.set_num_threads(64)
    w = np.zeros((4096, 4096), np.float32)
    (step,) = ag.explain(w[:m], (ag.quantize(w, format) if format else w).T).launches
    assert step.blocks >= 64 and step.arguments["threads"] == 64


def test_releases_the_gil():
    def sees_it_half_done():
        a, d = np.ones((2048, 2048), np.float32), np.zeros((2048, 2048), np.float32)
        caller = threading.Thread(target=ag.gemm, args=(a, a), kwargs={"out": d})
        corners, seen = d.diagonal()[::2047], set()
        caller.start()
        while caller.is_alive():
            seen.add(sum(corners.tolist()))  # both at once, under the GIL
        return 2048 in seen

    # A busy machine may not run this thread at the right moment.
    assert any(sees_it_half_done() for _ in range(20))


def test_idle_workers_sleep():
    script = """
import pathlib, time
others = set(pathlib.Path("/proc/self/task").iterdir())
ag.set_num_threads(4)
ag.gemm(*np.ones((2, 512, 512), np.float32))
workers = set(pathlib.Path("/proc/self/task").iterdir()) - others
while {(w / "stat").read_text().split()[2] for w in workers} != {"S"}:
    time.sleep(0.01)
print(len(workers))
"""
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    assert python(script) == "3"


def test_fork_even_while_another_thread_compiles():
    python("""
import os, threading
ag.set_num_threads(4)
a = np.ones((512, 512), np.float32)
assert (ag.gemm(a, a) == 512).all()
compiling = threading.Thread(target=lambda: [ag.gemm(a, ag.quantize(a, f).T) for f in ag.FORMATS])
compiling.start()
for format in ("mxfp4", "nvfp4", "mxint8", "fp8") * 2:
    child = os.fork()
    narrow = ag.gemm(a, ag.quantize(a, format).T)
    is_right = (ag.gemm(a, a) == 512).all() and np.allclose(narrow, 512)
    if not child:
        os._exit(0 if is_right else 1)
    assert is_right and os.waitpid(child, 0)[1] == 0
compiling.join()
""")


def test_ctrl_c_and_exit_with_work_in_flight():
    script = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
ag.set_num_threads(4)
a = np.ones((700, 700), np.float32)
def forever():
    while True:
        ag.gemm(a, a)
ag.gemm(a, a)
threading.Thread(target=forever, daemon=True).start()
try:
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    forever()
except KeyboardInterrupt:
    print(ag.gemm(a, a).min())
"""
    assert python(script) == "700.0"


def test_default_follows_omp_num_threads():
    assert python("print(ag.get_num_threads())", OMP_NUM_THREADS="3") == "3"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_tensors_use_pytorchs_threads_but_not_after_fork():
    pytest.importorskip("torch")
    python("""
import os, torch
torch.set_num_threads(3), ag.set_num_threads(4)
a, b = torch.randn(2, 600, 600).sin()
count = lambda: len(os.listdir("/proc/self/task"))
before, product = count(), ag.gemm(a, b).numpy()
assert count() == before
assert (product == ag.gemm(a.numpy(), b.numpy())).all() and count() == before + 3
if not (child := os.fork()):
    os._exit(int((product != ag.gemm(a, b).numpy()).any()))
assert os.waitpid(child, 0)[1] == 0
""")
