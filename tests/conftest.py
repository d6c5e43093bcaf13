import os
import zipfile
from pathlib import Path

import pytest

from anygemm.dispatch import gpus

DATA = Path(__file__).parent / "data"
GPUS = gpus()
# For the tests that start Python afresh, when the package is not installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(DATA.parents[1] / "src"), os.environ.get("PYTHONPATH", "")]
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not GPUS:
            item.add_marker(pytest.mark.skip(reason="no GPU here"))


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return GPUS[0] if request.param == "gpu" else "cpu"


@pytest.fixture(params=["sim:sm_90", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def hopper(request):
    return request.param


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """One layer from each producer of checkpoints, with the values that its own code gives."""
    folder = tmp_path_factory.mktemp("samples")
    with zipfile.ZipFile(DATA / "checkpoints.zip") as archive:
        archive.extractall(folder)
    return folder
