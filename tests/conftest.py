import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support import tiny as tiny_models

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
THREADS = torch.get_num_threads()
torch.set_num_threads(1)  # tiny models lose more to waking threads than they gain


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("gpus"):
        if 0 < torch.cuda.device_count() < marker.args[0]:
            pytest.skip(f"needs {marker.args[0]} GPUs, or none")


@pytest.fixture
def all_cores():
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a small random checkpoint that transformers wrote."""
    return cache(lambda name: tiny_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def reference():
    """The folder of outside data and specifications."""
    path = Path(os.environ.get("VLTRAIN_REFERENCE_DIR", Path(__file__).parents[2] / "shared")).resolve()
    if not (path / "data").is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"no reference data at {path}; set VLTRAIN_REFERENCE_DIR")
    return path
