"""Serve a model over an OpenAI-compatible API: `python server.py [MODEL] [--port 8000] ...`.

In an exported folder, MODEL defaults to that folder.
"""

from pathlib import Path

from vltrain import run_server

if __name__ == "__main__":
    run_server(Path(__file__).resolve().parent)
