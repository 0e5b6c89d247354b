"""The folder that a run writes, and the guard that keeps one run from overwriting another."""

import fcntl
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import yaml

from vltrain.errors import UserError

RUN_FORMAT = 1
_RESULTS = ("metrics.jsonl", "skipped.txt", "generations", "export", "adapter", "export.partial", "adapter.partial")


@dataclass(frozen=True)
class Run:
    """A run's results."""

    folder: Path

    @property
    def export(self) -> Path:
        """A Hugging Face folder with LoRA merged, and server.py."""
        return self.folder / "export"

    @property
    def adapter(self) -> Path | None:
        """The adapter in PEFT's format, after LoRA."""
        return path if (path := self.folder / "adapter").is_dir() else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The objects of metrics.jsonl."""
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text("utf-8").splitlines()]


class RunFolder:
    """Only rank 0 has one. Nothing in the folder changes before `start`."""

    def __init__(self, path: Path, recipe: Mapping[str, Any]) -> None:
        self.path, self._recipe = path, recipe
        self._lock: TextIO | None = None

    def is_finished(self, data_fingerprint: str | None = None) -> bool:
        """Whether the folder holds this very run, complete. Raises if it holds anything that starting would destroy."""
        cure = "Choose another output, or remove that folder."
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Choose another output.")
        try:
            facts = json.loads((self.path / "run.json").read_text("utf-8"))
            earlier = yaml.safe_load((self.path / "recipe.yaml").read_text("utf-8"))
            version = facts["format"]
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            if found := [name for name in ("run.json", "recipe.yaml", *_RESULTS) if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} holds {found[0]}, but is not a run that can be read. Move that elsewhere, or choose "
                    "another output."
                ) from None
            return False
        if version != RUN_FORMAT:
            raise UserError(f"{self.path} holds a run of format {version}. Upgrade vltrain, or choose another output.")
        if not Run(self.path).export.exists():
            return False
        if changes := _differences({**earlier, "output": None}, {**self._recipe, "output": None}):
            raise UserError(f"{self.path} holds a finished run of a different recipe ({'; '.join(changes)}). {cure}")
        if data_fingerprint not in (None, facts["data_fingerprint"]):
            raise UserError(f"{self.path} holds a finished run of this recipe on different data. {cure}")
        return True

    def start(self, facts: Mapping[str, Any]) -> None:
        """Claim the folder, and clear what an unfinished run left in it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {self.path}. Wait for it, or choose another output.") from None
        except OSError as error:
            raise UserError(f"{self.path} can't be written ({error}). Choose another output.") from None
        if self.is_finished():
            raise UserError(f"another run has just finished in {self.path}. Choose another output.")
        for path in (self.path / name for name in _RESULTS):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        (self.path / "recipe.yaml").write_text(
            yaml.safe_dump(dict(self._recipe), sort_keys=False, allow_unicode=True), "utf-8"
        )
        (self.path / "run.json").write_text(json.dumps({"format": RUN_FORMAT, **facts}, indent=2) + "\n", "utf-8")

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)

    def write_generations(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        path = self.path / "generations" / f"step-{step}.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")

    def write_skipped(self, faults: Iterable[str]) -> Path:
        path = self.path / "skipped.txt"
        path.write_text("".join(f"{fault}\n" for fault in faults), "utf-8", errors="replace")
        return path

    def close(self) -> None:
        if self._lock:
            self._lock.close()


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() <= new.keys():
        # A key that the earlier version didn't have is no difference.
        return [change for name in old for change in _differences(old[name], new[name], f"{key}.{name}".lstrip("."))]
    return [] if old == new else [f"{key} was {old}, and is now {new}"]
