"""A stand-in for the hub that takes uploads, on loopback."""

import base64
import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

WRITER, READER, COMMIT = "hf_fake_writer", "hf_fake_reader", "a" * 40


class Uploads(BaseHTTPRequestHandler):
    """Its server has each repository's `files` and whether it is `private`, and refuses a URL with `broken` in it."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if hub.broken and hub.broken in path:
            status, answer = 400, {"error": "it broke"}
        elif path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            status, answer = 200, {}
        elif token != WRITER and (token != READER or self.command != "GET" or path.endswith("/write")):
            status, answer = 403 if token == READER else 401, {"error": "not allowed"}
        else:
            status, answer = self.answer(hub, path, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content := json.dumps(answer).encode()))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def answer(self, hub, path, body):
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in hub.files else 200
            hub.files.setdefault(name, {".gitattributes": b""})
            hub.private.setdefault(name, asked.get("visibility") == "private")
            return status, {"url": f"{hub.url}/{name}"}
        if path.endswith("/objects/batch"):
            upload = {"upload": {"href": f"{hub.url}/blobs/new"}}
            return 200, {"objects": [each | {"actions": upload} for each in json.loads(body)["objects"]]}
        name = "/".join(path.split("/")[3:5])
        if name not in hub.files and path.startswith("/api/models/"):
            return 404, {"error": "no such repository"}
        if "/preupload/" in path:
            paths = [each["path"] for each in json.loads(body)["files"]]
            modes = {each: "lfs" if each.endswith(".safetensors") else "regular" for each in paths}
            return 200, {"files": [{"path": each, "uploadMode": modes[each], "shouldIgnore": False} for each in paths]}
        if "/tree/" in path:
            return 200, [{"type": "file", "oid": COMMIT, "path": each, "size": 1} for each in hub.files[name]]
        if "/commit/" in path:
            for kind, file in ((each["key"], each["value"]) for each in map(json.loads, body.splitlines()[1:])):
                if kind == "deletedFile":
                    del hub.files[name][file["path"]]
                else:
                    content = hub.blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                    hub.files[name][file["path"]] = content
            return 200, {"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        return 200, {"id": name, "sha": COMMIT, "private": hub.private.get(name)}

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    """The hub's client talks to it alone, with a token that may write. Large files go by Git LFS, not by Xet."""
    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as hub:
        hub.url, hub.files, hub.private, hub.blobs, hub.broken = f"http://127.0.0.1:{hub.server_port}", {}, {}, {}, ""
        for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITER, "NO_PROXY": "*", "no_proxy": "*"}.items():
            patch.setenv(name, value)
        settings = {
            "ENDPOINT": hub.url,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": os.devnull,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        huggingface_hub.close_session()  # a client reads the proxies as it is made
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            huggingface_hub.close_session()
