"""Files of a local folder, or of a repository on the Hugging Face hub."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import tqdm, validate_repo_id

from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure, typed_path


def find_folder(name: str, usual: Sequence[str], others: Sequence[str]) -> Path:
    """A local folder, or else those files of a hub id."""
    folder = typed_path(name) if is_folder(typed_path(name)) else download(name, usual, others)
    require_readable(folder, (*usual, *others))
    return folder


def is_folder(path: Path) -> bool:
    """A path that is barred to us is refused, so that it isn't taken for a hub id."""
    try:
        return stat.S_ISDIR(path.stat().st_mode)
    except PermissionError as error:
        if path.is_absolute() or os.access(os.curdir, os.X_OK):
            raise UserError(f"{path} can't be read {cause_and_cure(error)}.") from None
    except (OSError, ValueError):
        pass
    return False


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename or path} can't be read {cause_and_cure(error)}.") from None


def require_readable(folder: Path, names: Iterable[str]) -> None:
    """Those that exist. The libraries that read them would call them missing or damaged."""
    for path in (folder / name for name in names):
        with reading(path):
            if path.is_file():
                path.open("rb").close()


class _BarForLongWaits(tqdm):
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **{**settings, "delay": 2})


def download(repository: str, usual: Sequence[str], others: Sequence[str] = (), revision: str | None = None) -> Path:
    """The `usual` files, which nearly every such repository has, and those `others` that it has, names or patterns."""
    cure = "Give a model's folder, or a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct."
    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise UserError(f"there is no folder '{repository}'. {cure}") from None
    try:
        with suppress(LocalEntryNotFoundError):
            wanted: dict[str, Any] = {"allow_patterns": [*usual, *others], "ignore_patterns": "*/*"}
            folder = Path(snapshot_download(repository, revision=revision, tqdm_class=_BarForLongWaits, **wanted))
            if all((folder / name).is_file() for name in usual):
                return folder
        # Some mirrors serve a repository's files, but no list of them.
        # The usual ones come first and last, so that a download that was cut off doesn't pass for whole.
        names = [usual[0], *(name for name in others if "*" not in name), *usual[1:]]
        return _download_by_name(repository, names, revision)
    except Exception as error:  # the hub client passes on its transport's errors as well as its own
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        raise UserError(f"'{repository}' is not a folder, and the hub did not give it ({reason}). {cure}") from None


def _download_by_name(repository: str, names: Sequence[str], revision: str | None) -> Path:
    """All of one revision. The first must be there."""
    folder = Path(hf_hub_download(repository, names[0], revision=revision, tqdm_class=_BarForLongWaits)).parent
    for name in names[1:]:
        if try_to_load_from_cache(repository, name, revision=folder.name) is _CACHED_NO_EXIST:
            continue  # so that a model without it opens offline too
        try:
            hf_hub_download(repository, name, revision=folder.name, tqdm_class=_BarForLongWaits)
        except EntryNotFoundError as error:  # also raised when the network fails, and that must not pass for absence
            causes = (each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
            if not any(each.response.status_code == 404 for each in causes):
                raise
    return folder
