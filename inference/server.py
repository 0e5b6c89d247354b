"""Serve a model over an OpenAI-compatible API: `python server.py [MODEL] [--port 8000] ...`.

In an exported folder, MODEL defaults to that folder.
"""

# ruff: noqa: PTH120
import os  # Python has loaded these two already, so no file here can stand in for them
import sys

if __name__ == "__main__":
    # Python puts a script's folder first on the import path, and a model's folder may hold anyone's code.
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]

    from pathlib import Path

    from vltrain import run_server

    run_server(Path(folder))
