"""A dataset as Hugging Face's tools store it: a repository on the hub, its card, and what `save_to_disk` lists."""

import glob
import json
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vltrain.data.formats.folders import visible_files
from vltrain.data.formats.streams import is_litter, open_text
from vltrain.errors import UserError, suggestion

logger = logging.getLogger(__name__)

_CARDS = ("README.md", ".huggingface.yaml")
# Every repository has the last, without which the hub's client would warn that nothing matched.
_DESCRIPTIONS = (*_CARDS, "*dataset_dict.json", "*state.json", "*dataset_info.json", ".gitattributes")
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# The others of these change nothing here: a delimiter, and the key that holds a JSON file's records, are found.
_CONFIG_KEYS = {"data_files", "data_dir", "encoding", "features", "default", "description", "version"}
_CONFIG_KEYS |= {"sep", "delimiter", "field", "drop_labels"}

ClassNames = tuple[tuple[str, tuple[str, ...]], ...]
"""For each column that numbers its classes."""


class Repository:
    """Its files are fetched as they are asked for, since one of a dataset's configs may be a hundredth of it."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        from huggingface_hub import errors, get_cached_repo_tree

        self.name = name
        self.folder = self._download(_DESCRIPTIONS, revision)
        try:
            listed = [each.path for each in get_cached_repo_tree(name, repo_type="dataset", revision=self.folder.name)]
        except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that an older client filled
            listed = visible_files(self.folder)
        self.names = sorted((each for each in listed if not is_litter(each)), key=lambda each: each.split("/"))

    def _download(self, patterns: Iterable[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        from vltrain.checkpoint.hub import hub_faults

        with hub_faults(self.name, "dataset", revision):
            folder = Path(
                snapshot_download(self.name, repo_type="dataset", revision=revision, allow_patterns=sorted(patterns))
            )
            folder.mkdir(parents=True, exist_ok=True)  # it is not made if no file matches
        return folder

    def fetch(self, names: Sequence[str]) -> None:
        """Many files are asked for by their folders and suffixes, since each pattern is tried on each name."""
        absent = [name for name in names if not (self.folder / name).exists()]
        patterns = set(map(glob.escape, absent))
        if len(absent) > 1000:
            patterns = {glob.escape(name[: name.find("/") + 1]) + "*" + posixpath.splitext(name)[1] for name in absent}
        if patterns:
            self._download(patterns, self.folder.name)


@dataclass
class Card:
    """What the front matter of a README.md says of one config."""

    data_dir: str = ""
    splits: dict[str, list[str]] = field(default_factory=dict)
    encoding: str | None = None
    classes: ClassNames = ()
    has_other_configs: bool = False


def _front_matter(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path in filter(Path.is_file, (folder / name for name in _CARDS)):
        with open_text(path) as file:
            text = file.read()
        block = text if path.suffix == ".yaml" else (matter := _FRONT_MATTER.match(text)) and matter[1]
        if block and re.search("^(configs|dataset_info):", block, re.MULTILINE):
            found |= yaml.safe_load(block)
    return found


def _class_names(features: Sequence[dict[str, Any]]) -> ClassNames:
    found = []
    for feature in features:
        kind = feature.get("dtype") or feature.get("list") or feature.get("sequence")
        if isinstance(kind, dict) and "class_label" in kind:
            names = kind["class_label"]["names"]
            names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
            found.append((str(feature["name"]), tuple(map(str, names))))
    return tuple(found)


def _matching(names: Sequence[str], data_dir: str, patterns: Sequence[str]) -> list[str]:
    from fsspec.utils import glob_translate

    matchers = [re.compile(glob_translate(posixpath.normpath(posixpath.join(data_dir, each)))) for each in patterns]
    return list(dict.fromkeys(name for matcher in matchers for name in names if matcher.match(name)))


def _chosen_config(configs: Any, where: str, config: str | None) -> str:
    if config is not None and config not in configs:
        raise UserError(f"{where} has no config '{config}'. {suggestion(config, configs)}")
    if (name := config or configs.get_default_config_name()) is None:
        raise UserError(
            f"{where} has several configs. Name one of {', '.join(configs)}, as in {{path: ..., config: ...}}."
        )
    if others := [each for each in configs if each != name]:
        logger.info("Taking the config '%s' of %s, and not %s.", name, where, ", ".join(others))
    if unknown := sorted(configs[name].keys() - _CONFIG_KEYS):
        raise UserError(
            f"the README.md of {where} sets '{unknown[0]}' for its files, which is not supported. Load the dataset "
            "with datasets, and write it with save_to_disk."
        )
    return str(name)


def _card(matter: dict[str, Any], names: Sequence[str], where: str, config: str | None) -> Card:
    described = matter.get("dataset_info") or []
    described = described if isinstance(described, list) else [described]
    card, features = Card(), None
    if matter.get("configs"):
        from datasets.data_files import sanitize_patterns
        from datasets.utils.metadata import MetadataConfigs

        listed = [{**each, "config_name": str(each["config_name"])} for each in matter["configs"]]
        configs = MetadataConfigs.from_dataset_card_data({"configs": listed})
        own = configs[config := _chosen_config(configs, where, config)]
        card.data_dir, card.encoding = own.get("data_dir") or "", own.get("encoding")
        card.has_other_configs = len(configs) > 1
        features = next(each for each in listed if each["config_name"] == config).get("features")
        for split, patterns in sanitize_patterns(own["data_files"]).items() if own.get("data_files") else ():
            card.splits[split] = _matching(names, card.data_dir, patterns)
    elif config:  # as `push_to_hub` lays them out
        if config != "default" and not any(name.startswith(f"{config}/") for name in names):
            raise UserError(f"'{where}' has no configs to choose from. Remove that key.")
        card.data_dir = config if config != "default" else ""
    info = (each for each in described if not config or str(each.get("config_name", config)) == config)
    card.classes = _class_names(features or next((each.get("features") for each in info), None) or ())
    return card


def read_card(folder: Path, names: Sequence[str], where: str, config: str | None) -> Card:
    try:
        return _card(_front_matter(folder), names, where, config)
    except UserError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"the configs in the README.md of {where} can't be read ({reason}). Correct them.") from None


def listed_in(path: Path, key: str) -> Any:
    """From a file that `save_to_disk` writes, if it is there."""
    if not os.path.exists(path):  # noqa: PTH110 (false where it may not be read)
        return None
    try:
        with open_text(path) as file:
            return json.load(file).get(key)
    except (ValueError, AttributeError) as error:
        raise UserError(f"{path} can't be read ({error}). Write the dataset again with save_to_disk.") from None


def as_saved(folder: Path, names: Sequence[str], is_whole: bool = True) -> list[str]:
    """Where `save_to_disk` has listed its shards, only those: `map` and `filter` leave their caches beside them."""
    kept = list(names)
    for parent in sorted({posixpath.dirname(name) for name in names if name.endswith(".arrow")}):
        if (listed := listed_in(folder / parent / "state.json", "_data_files")) is not None:
            shards = [posixpath.join(parent, each["filename"]) for each in listed]
            if is_whole and (lost := sorted(set(shards).difference(names))):
                raise UserError(f"{folder / lost[0]} is missing, though state.json lists it. Copy the whole folder.")
            kept = [name for name in kept if name in shards or posixpath.dirname(name) != parent]
            if is_whole:  # a dataset may be saved inside the one that it was made from
                kept = [name for name in kept if name in shards or not name.startswith(posixpath.join(parent, ""))]
    return kept
