"""Installed as users install it, in a new environment outside the checkout."""

import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.support.commands import ROOT, free_port
from tests.support.samples import chat, noise, write_records
from tests.support.server import answers, eventually


@pytest.mark.full
@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_and_serve(tiny, tmp_path, source):
    """The new environment borrows this one's libraries, which take minutes to install, but not its vltrain."""

    def call(program, *arguments):
        done = subprocess.run(
            [tmp_path / "env/bin" / program, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    venv.create(tmp_path / "env", with_pip=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([shutil.which("git"), "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    if source == "wheel":
        call("pip", "wheel", "--no-deps", tmp_path / "clone")
    package = next(tmp_path.glob("*.whl"), f"git+{(tmp_path / 'clone').as_uri()}")
    call("pip", "install", "--no-deps", "--ignore-installed", package)
    shutil.rmtree(tmp_path / "clone")
    assert Path(call("python", "-c", "import vltrain; print(vltrain.__file__)").strip()).is_relative_to(
        tmp_path / "env"
    )
    write_records(tmp_path / "train.jsonl", [chat([noise(40, 40), "What?"], "noise")])
    call("vltrain", "init", tiny("idefics3"), "train.jsonl")
    assert "Kernels: cpp" in call("vltrain", "train", "recipe.yaml")
    assert (tmp_path / "runs/mine/report.html").is_file()
    url = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen(
        [tmp_path / "env/bin/python", "runs/mine/export/server.py", f"--port={port}"], cwd=tmp_path
    ) as server:
        try:
            eventually(lambda: answers(url))
            body = {"model": "export", "messages": chat(["Hi"]), "max_tokens": 2}
            assert httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False).json()["choices"]
            assert "<html" in httpx.get(url, trust_env=False).text
        finally:
            server.terminate()
