"""A hub mirror that serves files, but no list of them."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.commands import call

REVISION = "a" * 40
PROGRAM = """
from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import command_line
with command_line():
    print(*sorted(path.name for path in ModelFolder("some/model").weight_files()[0].parent.iterdir()))
"""


def test_files_are_fetched_by_name_and_a_fault_is_not_taken_for_absence(tiny, tmp_path):
    folder, denied = shutil.copytree(tiny("llama"), tmp_path / "model"), {"generation_config.json"}
    (folder / "tokenizer_config.json").unlink()

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = folder / self.path.rpartition("/")[2]
            content = path.read_bytes() if "/resolve/" in self.path and path.is_file() else b""
            self.send_response(400 if path.name in denied else 200 if content else 404)
            for header in {
                "Content-Length": len(content),
                "ETag": hashlib.sha256(content).hexdigest(),
                "X-Repo-Commit": REVISION,
                **({"X-Error-Code": "EntryNotFound"} if "/resolve/" in self.path and not content else {}),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        failed = call("python", "-c", PROGRAM, **variables)
        denied.clear()
        done = call("python", "-c", PROGRAM, **variables)
        server.shutdown()
    assert failed.returncode == 2 and "the hub did not give it" in failed.stderr
    assert done.stdout.split() == sorted(path.name for path in folder.iterdir()), done.stderr
    assert call("python", "-c", PROGRAM, **variables, HF_HUB_OFFLINE="1").stdout == done.stdout
