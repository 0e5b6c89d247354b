"""An export or an adapter goes to the Hugging Face hub: in one commit, and with the model's own files alone."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    errors,
    get_token,
)
from huggingface_hub.utils import validate_repo_id

from vltrain.checkpoint.folder import (
    ADAPTER_CONFIG_FILE,
    MODEL_FILES,
    SETTINGS_FILE,
    ModelFolder,
    as_bytes,
    read_json,
)
from vltrain.checkpoint.hub import reading, require_readable
from vltrain.checkpoint.model_files import LICENCES, code_files, without_local_paths
from vltrain.checkpoint.tensor_file import TensorFiles
from vltrain.checkpoint.weight_files import INDEX_FILE
from vltrain.errors import UserError
from vltrain.training.export.model_card import CARD_FILE, is_hub_name, names_paths, with_repository
from vltrain.training.export.replacing import SECOND_CARD, WEIGHTS

logger = logging.getLogger(__name__)

_LOG_IN = "Run hf auth login, or set HF_TOKEN, with a token that may write"
_BASE = "base_model_name_or_path"
_SETTINGS = (*MODEL_FILES, ADAPTER_CONFIG_FILE, "quantize_config.json")

Upload = dict[str, Path | bytes]


class Repository:
    """What can be refused is refused at once, so that no long export is made in vain. Only a push creates it."""

    def __init__(self, name: str, is_public: bool) -> None:
        self._api, self.name = HfApi(), name.removeprefix(f"{constants.ENDPOINT}/").rstrip("/")
        self._is_public = is_public
        try:
            validate_repo_id(self.name)
        except errors.HFValidationError:
            raise UserError(
                f"'{name}' is no repository's name. Give --push as owner/name, in letters, digits, '-', '_' and '.'."
            ) from None
        if not get_token():
            raise UserError(f"--push needs a token for the hub. {_LOG_IN}.")
        if "/" in self.name:  # without its owner, the name may be read as another's
            self._check_access()

    def _check_access(self) -> bool | None:
        """Gives whether it is private, if it exists and the hub tells."""
        is_private = None
        with self._faults():
            with _unless_missing():
                self._api.auth_check(self.name, write=True)
            with _unless_missing():
                is_private = self._api.model_info(self.name).private
        if is_private is False and not self._is_public:
            raise UserError(
                f"{self.name} is a public repository, so everyone could download the model. Add --public if you mean "
                "that, or name another."
            )
        return is_private

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def push(self, folder: Path) -> str:
        """An earlier model's files go in the same commit, so that no mix of the two is ever there. Others stay."""
        files, present = files_to_push(folder), []
        with self._faults():
            url = self._api.create_repo(self.name, private=not self._is_public, exist_ok=True)
        self.name = self.name if "/" in self.name else url.repo_id
        if self._check_access() and self._is_public:
            logger.warning("%s is a private repository already, and stays so.", self.name)
        if read_json(folder / ADAPTER_CONFIG_FILE).get(_BASE) == self.name:
            raise UserError(f"{self.name} is this adapter's base model, which it would replace. Name another.")
        for name in files.keys() & {CARD_FILE, SECOND_CARD}:
            files[name] = with_repository((folder / name).read_bytes(), self.name)
        if others := sorted(path.name for path in folder.iterdir() if path.name not in files):
            logger.info("Left out, as no part of the model: %s.", ", ".join(others))
        with self._faults():
            with _unless_missing():
                present = self._api.list_repo_files(self.name)
            stale = [
                name
                for name in present
                if name not in files and (name in (*_SETTINGS, "server.py") or WEIGHTS.fullmatch(name))
            ]
            operations: list[CommitOperation] = [*map(CommitOperationDelete, stale)]
            operations += [CommitOperationAdd(*each) for each in files.items()]
            self._api.create_commit(self.name, operations, commit_message="Upload with vltrain")
        return f"Pushed to {self.url}"

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except errors.OfflineModeIsEnabled:
            raise UserError("--push needs the hub, but offline mode is on. Unset HF_HUB_OFFLINE.") from None
        except Exception as error:  # the hub client passes on its transport's errors as well as its own
            cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
            answer = cause if isinstance(cause, errors.HfHubHTTPError) else None
            said = (answer and answer.server_message) or str(cause).strip().partition("\n")[0] or type(cause).__name__
            if answer and answer.response.status_code in (401, 403):
                raise UserError(
                    f"the hub doesn't let your token write to {self.name} ({said}). {_LOG_IN}, and check the owner."
                ) from None
            raise UserError(f"the push to {self.url} failed ({said}). Check the network, and try again.") from None


@contextmanager
def _unless_missing() -> Iterator[None]:
    """The repository may not be there yet. A company's own hub may lack a route, or a new repository's branch."""
    try:
        yield
    except errors.HfHubHTTPError as error:
        reply = error.response
        if reply.status_code not in (404, 405, 501) and reply.headers.get("X-Error-Code") != "RepoNotFound":
            raise


def files_to_push(folder: Path) -> Upload:
    """By a list of what belongs to a model, since answer files, notes and other tools' arguments may lie beside it."""
    require_readable(folder, _SETTINGS)
    settings = {name: read_json(folder / name) for name in _SETTINGS if name.endswith(("config.json", "map.json"))}
    is_adapter = bool(settings[ADAPTER_CONFIG_FILE]) and not settings["config.json"]
    weights = (
        ["adapter_model.safetensors"] if is_adapter else [path.name for path in ModelFolder(folder).weight_files()]
    )
    TensorFiles([folder / name for name in weights])  # each is there, and whole
    if odd := [name for name in weights if not WEIGHTS.fullmatch(name)]:
        raise UserError(f"{folder} is no export, as its weights are in {odd[0]}. Push it with hf upload.")
    weights += [INDEX_FILE] if any("-of-" in name for name in weights) else []
    if is_adapter and (folder / "args.json").exists():
        raise UserError(
            f"{folder} has its prompt settings in args.json, which also holds local paths and may hold a token. Give a "
            "FOLDER too, so that it is merged and pushed as a model."
        )
    own = ("server.py",) if (folder / SETTINGS_FILE).exists() else ()
    names = (
        *_SETTINGS,
        *LICENCES,
        *code_files(folder, list(settings.values())),
        *own,
        CARD_FILE,
        SECOND_CARD,
        *weights,
    )
    files: Upload = {name: folder / name for name in names if (folder / name).is_file()}
    base = settings[ADAPTER_CONFIG_FILE].get(_BASE)
    for name, content in without_local_paths(settings).items():
        if name == ADAPTER_CONFIG_FILE and isinstance(content, dict) and content:
            content[_BASE] = base if is_hub_name(base) else None
        if content != settings[name]:
            files[name] = as_bytes(content)
    for name in files.keys() & {CARD_FILE, SECOND_CARD}:
        with reading(folder / name):
            text = (folder / name).read_text("utf-8", errors="replace")
        if base and not is_hub_name(base) and f"base_model: {base}" in text:  # PEFT's own, which says little else
            del files[name]
        elif names_paths(text):
            raise UserError(
                f"{folder / name} is the first release's card, whose recipe has local paths. Export the run's "
                "checkpoint again, or take the paths out of the card."
            )
    return files
