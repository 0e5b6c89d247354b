"""The files beside a model's weights that belong to it, and so go into what is handed on. No other file does."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vltrain.checkpoint.folder import INPUT_FILES, MODEL_FILES, SETTINGS_FILE, Files, ModelFolder, as_bytes
from vltrain.checkpoint.hub import reading
from vltrain.checkpoint.weight_files import NAMED_IN_CONFIG
from vltrain.platform.lfs import POINTER_START

LICENCES = tuple(
    f"{name}{ending}"
    for name in ("LICENSE", "LICENCE", "LICENSE-MODEL", "LICENSE-CODE", "NOTICE", "USE_POLICY")
    for ending in ("", ".txt", ".md")
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)\s+import|\s*import\s+\(?([\w\s,]+?)\)?\s*$)", re.MULTILINE)
_PLACES = ("name_or_path", "_file", "_path", "_dir", NAMED_IN_CONFIG)


def copy_model_files(source: ModelFolder, target: Path, files: Files, with_config: bool = True) -> None:
    """The source's own, with `files` laid over them. Without the config, those that prepare a model's inputs."""
    names = MODEL_FILES if with_config else INPUT_FILES
    settings = {name: source.read_json(name) for name in names if name.endswith(("config.json", "tokens_map.json"))}
    for name in (*names, *LICENCES, *code_files(source.path, list(settings.values()))):
        if source.has(name) and not (content := source.read_bytes(name)).startswith(POINTER_START):
            (target / name).write_bytes(content)
    placed = {name: content for name, content in settings.items() if _without_places(content) != content}
    write_files(target, without_local_paths({**placed, **files}))


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(as_bytes(content))


def without_local_paths(files: Files) -> Files:
    """transformers notes in its files where it had loaded them from, which is wrong for a copy."""
    return {name: content if name == SETTINGS_FILE else _without_places(content) for name, content in files.items()}


def _without_places(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {
        key: _without_places(value)
        for key, value in content.items()
        if not (str(key).endswith(_PLACES) and isinstance(value, str))
    }


def code_files(folder: Path, settings: list[dict[str, Any]]) -> list[str]:
    """Those that an `auto_map` names, and those that they import. transformers needs them; we never run them."""
    found: list[str] = []
    waiting = [module for each in settings for module in _mapped_modules(each)]
    while waiting:
        with reading(path := folder / f"{(module := waiting.pop())}.py"):
            if module.isidentifier() and path.name not in found and path.is_file():
                found.append(path.name)
                imports = _RELATIVE_IMPORT.findall(path.read_text("utf-8", errors="replace"))
                waiting += [name.strip() for one, several in imports for name in (one or several).split(",")]
    return found


def _mapped_modules(content: Any, is_map: bool = False) -> Iterator[str]:
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _mapped_modules(value, is_map or key == "auto_map")
    elif is_map and isinstance(content, list):
        for value in content:
            yield from _mapped_modules(value, is_map)
    elif is_map and isinstance(content, str):
        yield content.partition(".")[0]
