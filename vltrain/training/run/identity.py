"""What makes a run the same run: its recipe, but for how it is carried out, and the content of its files."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.dataset import Dataset
from vltrain.data.records.fields import UNUSED
from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure, typed_path
from vltrain.training.distributed.world import World
from vltrain.training.recipe.schema import Recipe

Sources = dict[str, dict[str, str]]
"""Digests, by what they are for and by file."""

_FREE_KEYS = {
    *("output", "parallel", "eval", "log", "media.feature_cache_mb", "export.check", "export.checkpoint"),
    *(
        f"train.{key}"
        for key in ("micro_batch_tokens", "activation_checkpointing", "kernels", "save_every", "keep_last")
    ),
    *("train.steps", "train.epochs"),  # compared as a number of steps
    *("model", "revision", "adapter", "chat_template", "data.media_root"),  # compared by content
    *("train.profile", "train.max_hours", "callbacks", "export.base_model"),
}
_MODEL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "vltrain.json", "chat_template.*"),
    *(
        "tokenizer.*",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
        "added_tokens.json",
        "special_tokens_map.json",
    ),
)
_NAMED = 5


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} can't be read {cause_and_cure(error)}.") from None


def model_settings(folder: ModelFolder) -> dict[str, str]:
    """The digests of its files but for the weights."""
    small = sorted(path for pattern in _MODEL_FILES for path in folder.path.glob(pattern) if path.is_file())
    return {path.name: file_digest(path) for path in small}


def model_weights(folder: ModelFolder, world: World) -> dict[str, str]:
    paths = world.together(folder.weight_files)
    return dict(zip((path.name for path in paths), world.in_shares(paths, file_digest), strict=True))


def model_sources(folder: ModelFolder, world: World) -> dict[str, str]:
    return model_weights(folder, world) | world.on_first(lambda: model_settings(folder))


def template_sources(recipe: Recipe) -> dict[str, str]:
    """One that is absent is reported where it is read."""
    paths = [typed_path(recipe.chat_template)] if recipe.chat_template else []
    return {str(path): file_digest(path) for path in paths if path.is_file()}


def data_sources(train: Dataset, validation: Dataset | None) -> Sources:
    def by_file(dataset: Dataset, digests: list[str]) -> dict[str, str]:
        return dict(zip((str(file.path) for file in dataset.files), digests, strict=True))

    return {
        "data.train": by_file(train, train.facts.digests),
        "data.validation": by_file(validation, validation.facts.digests) if validation else {},
        "the media of": by_file(train, train.facts.media_fingerprints),
    }


def is_lenient(earlier: dict[str, Any]) -> bool:
    """Whether the version that stored this recipe passed over unknown columns, and took boxes as they were written."""
    return "encoding" not in earlier["data"]


def compared(recipe: Recipe) -> dict[str, Any]:
    """Without the data's paths: its content decides."""
    values = recipe.filled_in()
    values["data"]["boxes"] = recipe.data.boxes or "as_written"  # a record that is taken is the same under both
    for key in ("train", "validation"):
        values["data"][key] = [
            source.model_dump(mode="json", exclude={"path", "media_root", "revision"})
            for source in recipe.data.sources(key)
        ]
    return values


def recipe_changes(old: Any, new: Any, key: str = "") -> list[str]:
    """The differences that would change the result."""
    # A run that would have stopped at a bad record has met none so far.
    if key in _FREE_KEYS or (key, new) == ("data.on_error", "skip") or old == new:
        return []
    if key in ("data.train", "data.validation"):
        if len(old) != len(new):
            return [f"{key} had {len(old)} source(s), and now has {len(new)}"]
        return [change for pair in zip(old, new, strict=True) for change in recipe_changes(*pair, f"{key}.")]
    if isinstance(old, dict) and isinstance(new, dict):
        keys = {name: f"{key.removesuffix('.')}.{name}".lstrip(".") for name in {**old, **new}}
        return [change for name in keys for change in recipe_changes(old.get(name), new.get(name), keys[name])]
    return [f"{key} was {'unset' if old is None else old}, and is now {'unset' if new is None else new}"]


def refuse_changes(recipe: Recipe, changes: Sequence[str], what: str, cure: str = "") -> None:
    if changes:
        found = f"{recipe.output} holds {what} ({'; '.join(changes)})"
        raise UserError(f"{found}. Undo that, or choose another output.{cure}")


def refuse_other_recipe(recipe: Recipe, earlier: dict[str, Any], what: str) -> None:
    """A key that the earlier version didn't have counts as its default."""
    try:
        now = compared(recipe)
        for part in (now["data"], *now["data"]["train"], *now["data"]["validation"]) if is_lenient(earlier) else ():
            (part["columns"] or {}).pop(UNUSED, None)
        if is_lenient(earlier) and recipe.media.bit_depth == 16:  # as that version read every deep image
            now["media"]["bit_depth"] = None
        changes = recipe_changes(compared(Recipe.model_validate(earlier)), now)
    except ValidationError as error:
        changes = [f"this version can't read its {'.'.join(map(str, error.errors()[0]['loc'])) or 'keys'}"]
    may_branch = all(change.startswith(("train.", "data.")) for change in changes)
    cure = f" There, train.resume_from: {recipe.output} goes on from this run." if may_branch else ""
    refuse_changes(recipe, changes, f"{what} of a different recipe", cure)


def source_changes(old: Sources, new: Sources) -> list[str]:
    def changes() -> Iterator[str]:
        for key, after in new.items():
            before = old.get(key, {})
            if list(before.values()) == list(after.values()):
                continue  # the same files, wherever they are now
            if before == after:
                yield f"the files of {key} are in another order"
            for name in {**before, **after}:
                if key == "the media of" and old.get("data.train", {}).get(name) != new["data.train"].get(name):
                    continue  # said already
                if before.get(name) != after.get(name):
                    how = "is new" if name not in before else "changed" if name in after else "is gone"
                    yield f"{key} file {name} {how}"

    found = list(changes())
    return found if len(found) <= _NAMED else [*found[:_NAMED], f"and {len(found) - _NAMED} more"]
