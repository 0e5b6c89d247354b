"""A model or an adapter that the user may not read."""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support.models.adapters import tuned
from vltrain import Engine, UserError

NOBODY = 65534


def open_engine(folder):
    if not os.getuid():
        os.setuid(NOBODY)
    Engine(folder / "model", lora_modules={"x": folder / "run/adapter"}, kernels="reference").close()


@pytest.fixture(scope="module")
def folder(tiny):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        tuned(shutil.copytree(tiny("llama"), Path(name, "model")), Path(name, "run"), 0)
        Engine(Path(name, "model"), kernels="reference", kv_cache_tokens=16).close()  # imports all that the child needs
        for path in (Path(name), *Path(name).rglob("*")):
            path.chmod(0o755)
        yield Path(name)


@pytest.mark.parametrize(
    "closed",
    [
        *("model", "model/config.json", "model/model.safetensors", "model/tokenizer.json", "run", "run/adapter"),
        *(f"run/adapter/{name}" for name in ("adapter_config.json", "adapter_model.safetensors", "vltrain.json")),
    ],
)
def test_the_error_names_the_cause(folder, closed):
    (folder / closed).chmod(0)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            error = pool.submit(open_engine, folder).exception()
    finally:
        (folder / closed).chmod(0o755)
    assert isinstance(error, UserError), repr(error)
    assert "permissions" in str(error) and Path(closed).name in str(error)
