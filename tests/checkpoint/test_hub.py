"""Downloading a model from a stand-in for the hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.commands import call

REVISION = "a" * 40
PROGRAM = """
from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import command_line
with command_line():
    print(*sorted(path.name for path in ModelFolder("some/model").weight_files()[0].parent.iterdir()))
"""


@pytest.mark.full
def test_files_are_fetched_and_a_fault_is_not_taken_for_absence(tiny, tmp_path):
    folder, denied = shutil.copytree(tiny("llama"), tmp_path / "model"), {"generation_config.json"}
    (folder / "tokenizer_config.json").unlink()

    listing = [
        {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": REVISION} for path in folder.iterdir()
    ]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = folder / self.path.rpartition("/")[2]
            if "/resolve/" in self.path:
                content = path.read_bytes()
            else:
                content = json.dumps(
                    listing if "/tree/" in self.path else {"id": "some/model", "sha": REVISION}
                ).encode()
            self.send_response(400 if path.name in denied else 200)
            for header in {
                "Content-Length": len(content),
                "ETag": hashlib.sha256(content).hexdigest(),
                "X-Repo-Commit": REVISION,
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        failed = call("python", "-c", PROGRAM, **variables)
        denied.clear()
        done = call("python", "-c", PROGRAM, **variables)
        server.shutdown()
    assert failed.returncode == 2 and "the hub did not give it" in failed.stderr
    assert done.stdout.split() == sorted(path.name for path in folder.iterdir()), done.stderr
    assert call("python", "-c", PROGRAM, **variables, HF_HUB_OFFLINE="1").stdout == done.stdout
