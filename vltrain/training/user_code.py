"""The functions and classes of a user's that a recipe names."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from vltrain.errors import UserError, suggestion
from vltrain.platform.paths import typed_path
from vltrain.training.distributed.stopping import Stopped


def load_named(spelling: str, kind: str) -> tuple[Any, str]:
    """What `file.py:name` or `module:name` stands for, and a digest of its file. `kind` is its use, for a message."""
    home, _, name = spelling.rpartition(":")
    beside = Path(f"{home.replace('.', '/')}.py")  # a launcher doesn't put the working directory on the path
    path = typed_path(home) if home.endswith(".py") else beside
    try:
        if home.endswith(".py") or beside.is_file():
            spec: Any = importlib.util.spec_from_file_location(f"vltrain_user_{path.stem}", path)
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(home)
        source = Path(file).read_bytes() if (file := getattr(module, "__file__", None)) else home.encode()
    except Stopped:
        raise
    except (Exception, SystemExit) as error:  # it is the user's code
        raise UserError(f"{home} can't be loaded ({error!r}). Name a {kind} as file.py:name.") from None
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise UserError(f"{home} has no {kind} '{name}'. {suggestion(name, known)}")
    return function, hashlib.sha256(source).hexdigest()
