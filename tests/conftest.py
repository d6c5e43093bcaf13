import gc
import os
import zipfile
from pathlib import Path

import pytest

from anygemm.dispatch import gpus

DATA = Path(__file__).parent / "data"
GPUS = gpus()
# `make test-vllm` names these, and runs them in an environment of their own.
collect_ignore = ["vllm"]
# For the tests that start Python afresh, when the package is not installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(DATA.parents[1] / "src"), os.environ.get("PYTHONPATH", "")]
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPUS:
            item.add_marker(pytest.mark.skip(reason="no GPU here"))


@pytest.fixture
def no_old_graphs():
    """CUDA aborts a capture during which the collector destroys an earlier graph."""
    gc.collect()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return GPUS[0] if request.param == "gpu" else "cpu"


@pytest.fixture(params=["sim:sm_90", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def hopper(request):
    return request.param


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """One layer from each producer of checkpoints, with the values that its own code gives."""
    return unpacked("checkpoints", tmp_path_factory)


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Tiny whole models, as their producers wrote them."""
    return unpacked("models", tmp_path_factory)


@pytest.fixture(scope="session")
def integer_exports(tmp_path_factory):
    """Tiny whole models with integer weights, as their producers wrote them."""
    return unpacked("integer-models", tmp_path_factory)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """What anygemm saved at format version 1."""
    return unpacked("version1", tmp_path_factory)


def unpacked(name, factory):
    folder = factory.mktemp(name)
    with zipfile.ZipFile(DATA / f"{name}.zip") as archive:
        archive.extractall(folder)
    return folder
