"""What a long-running process meets."""

import sys
from collections import Counter
from functools import partial

import pytest
from mutated_checkpoints import outcomes, unpack_samples
from random_products import faults_of_family
from test_threads import python

import anygemm as ag

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MEGABYTES = """
def megabytes(field="VmRSS"):
    return int(open("/proc/self/status").read().partition(field + ":")[2].split()[0]) / 1024
"""


@pytest.mark.parametrize("seed", range(12))
def test_random_products(seed, device, request):
    request.addfinalizer(partial(ag.set_num_threads, ag.get_num_threads()))
    assert faults_of_family(seed, device, 12) == []


@pytest.mark.parametrize(
    ("seed", "target"), [*enumerate(("gfx950", "gfx1100", "gfx1250", "sm_90"))]
)
def test_random_products_on_the_simulator(seed, target):
    assert faults_of_family(seed, f"sim:{target}") == []


def test_mutated_checkpoints(tmp_path):
    seen = Counter(outcomes(unpack_samples(tmp_path), 600))
    assert seen["refused"] > 200 and seen["loaded"] > 50


@on_linux
def test_memory_and_kernels_level_off():
    python(f"""{MEGABYTES}
from anygemm.backends.cpu.backend import _compiled
random, x = np.random.default_rng(0), np.ones((200, 200), np.float32)
weights = [ag.quantize(x[:n, :k], "mxfp4").T for n, k in random.integers(1, 200, (300, 2))]
def sweep(calls):
    for m, n, i in random.integers(1, 200, (calls, 3)).tolist():
        w = weights[i] if n % 2 else x[:i, :n]
        assert ag.gemm(x[:m, : w.shape[0]], w)[0, 0] == w.shape[0]
    return megabytes(), _compiled.cache_info().misses
(memory, kernels), (later_memory, later_kernels) = sweep(10_000), sweep(10_000)
assert later_memory - memory < 4 and later_kernels == kernels < 40, (memory, later_memory, kernels)
""")


def test_running_out_of_memory(device):
    script = f"""
tall = np.broadcast_to(np.float32(1), (1 << 19, 2))
try:
    ag.gemm(tall, tall.T, device="{device}")
except MemoryError:
    print(ag.gemm(tall[:1], tall[:1].T, device="{device}").item())
"""
    assert python(script) == "2.0"


def test_import_loads_no_framework_or_driver():
    script = """
import sys
unwanted = ("torch", "jax", "cupy", "typer", "anygemm.backends.nvidia", "anygemm.backends.amd")
print([name for name in unwanted if name in sys.modules])
"""
    assert python(script) == "[]"
