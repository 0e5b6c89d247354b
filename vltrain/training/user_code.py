"""The functions and classes of a user's that a recipe names."""

import hashlib
import importlib.util
import inspect
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from vltrain.errors import UserError, suggestion
from vltrain.platform.paths import cache_folder, typed_path
from vltrain.training.distributed.stopping import Stopped


def load_named(spelling: str, kind: str) -> tuple[Any, str]:
    """What `file.py:name` or `module:name` stands for, and a digest of its file. `kind` is its use, for a message."""
    home, _, name = spelling.rpartition(":")
    try:
        if path := _file_of(home):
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
    with suppress(OSError):
        (note := _note(spelling, kind)).parent.mkdir(0o700, parents=True, exist_ok=True)
        note.touch(0o600)
    return function, hashlib.sha256(source).hexdigest()


def has_been_loaded(spelling: str, kind: str) -> bool:
    """Whether this user has put the very same code to this use before, wherever its file was then."""
    with suppress(OSError, ValueError):
        return _note(spelling, kind).exists()
    return False


def _file_of(home: str) -> Path | None:
    """None for an installed module."""
    beside = Path(f"{home.replace('.', '/')}.py")  # a launcher doesn't put the working directory on the path
    return typed_path(home) if home.endswith(".py") else beside if beside.is_file() else None


def _note(spelling: str, kind: str) -> Path:
    home, _, name = spelling.rpartition(":")
    source = path.read_bytes() if (path := _file_of(home)) and path.is_file() else b""
    # Code that knows its own place may load what lies beside it.
    place = home if not path else str(path.resolve()) if b"__file__" in source else None
    return cache_folder() / "code" / hashlib.sha256(ascii((kind, name, source, place)).encode()).hexdigest()
