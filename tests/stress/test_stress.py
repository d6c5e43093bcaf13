"""What a long-running process meets."""

import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from mutated_checkpoints import outcomes, unpack_samples
from random_layers import layer_faults, product_faults
from random_products import Dice, faults_of_family
from test_threads import python

import anygemm as ag


@pytest.mark.parametrize("seed", range(12))
def test_random_products(seed, device, request):
    request.addfinalizer(partial(ag.set_num_threads, ag.get_num_threads()))
    assert faults_of_family(seed, device, 12) == []


@pytest.mark.parametrize(
    ("seed", "target"), [*enumerate(("gfx950", "gfx1100", "gfx1250", "sm_90"))]
)
def test_random_products_on_the_simulator(seed, target):
    assert faults_of_family(seed, f"sim:{target}") == []


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_and_gates(seed, device):
    for faults in (layer_faults, product_faults):
        assert list(faults(Dice(seed), device, (100, 100, 200))) == []


def test_mutated_checkpoints(tmp_path):
    seen = Counter(outcomes(unpack_samples(tmp_path), 600))
    assert seen["refused"] > 200 and seen["loaded"] > 50


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_and_kernels_level_off():
    script = Path(__file__).with_name("changing_shapes.py")
    subprocess.run([sys.executable, script, "cpu", "20000"], check=True, timeout=180)


def test_running_out_of_memory(device):
    rows = 1 << 24 if device == "cpu" else 1 << 19  # a GPU refuses that many tiles first
    script = f"""
tall = np.broadcast_to(np.float32(1), ({rows}, 2))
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
