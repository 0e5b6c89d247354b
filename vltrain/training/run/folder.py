"""The folder that a run writes, and the guard that keeps one run from overwriting another."""

import json
import logging
import math
import os
import secrets
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from vltrain.checkpoint.folder import read_json
from vltrain.checkpoint.runs.stored import RUN_FORMAT
from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure, sync, typed_path, write_whole

logger = logging.getLogger(__name__)

METRICS, REFERENCES, RECORD_LIST = "metrics.jsonl", "references.jsonl", "record-list.jsonl"
GIVEN_DATA, SPLIT_HISTORY = "given-data", "split.json"
_FAULTS = "reported-faults.jsonl"
_MODELS = ("export", "adapter")
_RESULTS = (
    *("run.json", "recipe.yaml", METRICS, REFERENCES, RECORD_LIST, SPLIT_HISTORY, _FAULTS),
    *("skipped.txt", "report.html", "generations", *_MODELS),
)
_OWN = (*_RESULTS, GIVEN_DATA, "checkpoints", "profile", "tensorboard", "wandb", "references.safetensors")


@dataclass(frozen=True)
class Run:
    """A run's results."""

    folder: Path

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        object.__setattr__(self, "folder", typed_path(os.fspath(folder)))

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def is_finished(self) -> bool:
        """If not, the same call goes on with it."""
        return bool(read_json(self.folder / "run.json").get("finished"))

    @property
    def export(self) -> Path:
        """A Hugging Face folder with LoRA merged, and server.py."""
        return self.folder / "export"

    @property
    def adapter(self) -> Path | None:
        """The adapter in PEFT's format, after LoRA."""
        return path if (path := self.folder / "adapter").is_dir() else None

    @property
    def report(self) -> Path | None:
        return path if (path := self.folder / "report.html").is_file() else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The objects of metrics.jsonl."""
        try:
            return list(json_lines(self.folder / METRICS))
        except OSError as error:
            raise UserError(f"{error.filename} can't be read ({error.strerror}). Name a run's folder.") from None


@dataclass(frozen=True)
class Finished:
    """A run that has reached its export, even if it has been made longer since, or some of its results are gone."""

    recipe: dict[str, Any]
    facts: dict[str, Any]

    @property
    def model_path(self) -> str | None:
        return self.facts.get("model_path")


class RunFolder:
    """Only rank 0 uses one. None of the folder's results change before `start`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BaseFileLock | None = None
        self._facts: dict[str, Any] = {}
        self._unwritten: dict[str, bytearray] = defaultdict(bytearray)
        self._failed: set[str] = set()

    def open(self) -> Finished | None:
        """Claim the folder if it holds a run."""
        self.inspect()
        if (self.path / "run.json").is_file():
            self._claim()
        return self.inspect()

    def inspect(self) -> Finished | None:
        """Raises if the folder holds something other than a run that starting would destroy."""
        if os.path.isfile(self.path):  # noqa: PTH113 (unlike the method, it takes a folder that is not ours)
            raise UserError(f"{self.path} is a file. Choose another output.")
        try:
            facts = json.loads((self.path / "run.json").read_text("utf-8"))
            version = facts["format"]
            is_finished = facts["finished"] or any((self.path / name).exists() for name in _MODELS)
            recipe = yaml.safe_load((self.path / "recipe.yaml").read_text("utf-8")) if is_finished else None
        except PermissionError as error:
            raise UserError(
                f"{error.filename} can't be read {cause_and_cure(error)}, or choose another output."
            ) from None
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
            if found := [name for name in _RESULTS if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} holds {found[0]}, but is not a run that can be read. Move that elsewhere, or choose "
                    "another output."
                ) from None
            return None
        if version != RUN_FORMAT:
            raise UserError(f"{self.path} holds a run of format {version}. Upgrade vltrain, or choose another output.")
        return Finished(recipe, facts) if recipe else None

    def _claim(self) -> None:
        with self._writing():
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            try:
                self._lock = FileLock(self.path / ".lock", blocking=False, thread_local=False).acquire().lock
            except Timeout:
                raise UserError(
                    f"another run is writing to {self.path}. Wait for it, or choose another output."
                ) from None

    def start(self, recipe: Mapping[str, Any], facts: Mapping[str, Any], step: int, is_evaluated: bool) -> None:
        """Cut the results back to those of the first `step` steps, with the last one's evaluation or without."""
        if not self._lock:
            self._claim()
            if (self.path / "run.json").exists():
                raise UserError(f"another run has just used {self.path}. Choose another output.")
        self._make_private()
        # The inode tells a run that was trained here from one that was downloaded, whose recipe must not run code.
        self._facts = {"format": RUN_FORMAT, "inode": self.path.stat().st_ino, **facts}
        self.mark(finished=False)
        end = (step, is_evaluated) if step else (-1, False)
        with self._writing():
            write_whole(self.path / "recipe.yaml", yaml.safe_dump(dict(recipe), sort_keys=False, allow_unicode=True))
            with open(self.path / METRICS, "a+b", opener=_private) as file:
                file.seek(0)
                file.truncate(sum(map(len, takewhile(lambda line: _place_of(line) <= end, file))))
            for path in self.path.glob("generations/step-*.jsonl"):
                if (number := path.stem.removeprefix("step-")).isdecimal() and (int(number), True) > end:
                    path.unlink()
            (self.path / "skipped.txt").unlink(missing_ok=True)
            if not step:
                (self.path / _FAULTS).unlink(missing_ok=True)

    def _make_private(self) -> None:
        """It holds records. A folder with other things in it, such as a home folder, keeps its own permissions."""
        entries = [path for path in self.path.iterdir() if not path.name.startswith(".")]
        own = [path for path in entries if path.name in _OWN]
        private = [path for path in own if path.name not in _MODELS]
        if len(own) == len(entries) and not self.path.stat().st_mode & stat.S_ISVTX:
            private.append(self.path)
        for path in private:
            with suppress(OSError):  # not every file system has permissions
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o077)

    def mark(self, finished: bool, **facts: Any) -> None:
        """The facts stay until the next start."""
        self._facts |= {**facts, "finished": finished}
        with self._writing():
            write_whole(self.path / "run.json", json.dumps(self._facts, indent=2) + "\n")

    def write_split(self, stored: Mapping[str, Any]) -> None:
        with self._writing():
            write_whole(self.path / SPLIT_HISTORY, json.dumps(stored))

    def write_record_list(self, lines: Iterable[str]) -> None:
        with self._writing():
            write_whole(self.path / RECORD_LIST, "".join(lines))

    def append(self, name: str, value: Any) -> None:
        """A line of JSON. While the file can't be written, its lines wait."""
        self._unwritten[name] += _json(value).encode() + b"\n"
        self._flush(name)

    def read(self, name: str) -> list[Any]:
        """What `append` has written, or nothing if the file can't be read."""
        try:
            return list(json_lines(self.path / name))
        except OSError:
            return []

    def _flush(self, name: str) -> None:
        with self._logging(name), open(self.path / name, "ab", buffering=0, opener=_private) as file:
            size, lines = file.tell(), self._unwritten[name]
            try:
                written = 0
                while written < len(lines):
                    written += file.write(lines[written:])
            except OSError:
                with suppress(OSError):
                    file.truncate(size)  # no half of a line stays
                raise
            lines.clear()

    def sync_metrics(self) -> None:
        self._flush(METRICS)
        with self._logging(METRICS):
            sync(self.path / METRICS)

    def write_generations(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        path = self.path / "generations" / f"step-{step}.jsonl"
        with self._logging("generations"):
            path.parent.mkdir(0o700, exist_ok=True)
            write_whole(path, "".join(_json(row, ensure_ascii=False) + "\n" for row in rows))

    def trace_path(self, step: int) -> Path:
        with self._writing():
            (folder := self.path / "profile").mkdir(0o700, exist_ok=True)
        return folder / f"step-{step}.json"

    def write_skipped(self, faults: Iterable[str]) -> Path:
        with self._logging("skipped.txt"):
            write_whole(self.path / "skipped.txt", "".join(f"{fault}\n" for fault in faults))
        return self.path / "skipped.txt"

    def note_faults(self, faults: Iterable[str]) -> None:
        """The bad records that the user has been told to mend, and that may therefore change."""
        if self._lock:
            for fault in faults:
                self.append(_FAULTS, fault)

    def noted_faults(self) -> list[str]:
        return self.read(_FAULTS)

    def create_marker(self) -> Path:
        """A new file, for the other ranks to look for, in the folder or in the one where it will be made."""
        with self._writing():
            nearest = next(folder for folder in (self.path, *self.path.parents) if folder.is_dir())
            (path := nearest / f".marker-{secrets.token_hex(8)}").touch()
        return path

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self.path} can't be written {cause_and_cure(error)}, and run the same command again, or choose "
                "another output."
            ) from None

    @contextmanager
    def _logging(self, name: str) -> Iterator[None]:
        """For what is worth less than the steps since the last checkpoint."""
        try:
            yield
        except OSError as error:
            if name not in self._failed:
                logger.warning("%s can't be written %s. Training goes on.", self.path / name, cause_and_cure(error))
            self._failed.add(name)

    def close(self) -> None:
        for name in (name for name, lines in self._unwritten.items() if lines):
            self._flush(name)
        if self._lock:
            self._lock.release()


def json_lines(path: Path) -> Iterator[Any]:
    """Without a line that a kill has cut off, or that is still being written."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError):
                yield json.loads(line)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _json(value: Any, **options: Any) -> str:
    """With null for a number that is not finite, which JSON doesn't have."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(value), **options)


def _place_of(line: bytes) -> tuple[float, bool]:
    """Its step, and whether it is that step's evaluation. A line that a crash cut off belongs to no step."""
    with suppress(ValueError, LookupError, TypeError):
        if line.endswith(b"\n"):
            return float((metrics := json.loads(line))["step"]), "loss" not in metrics
    return math.inf, False
