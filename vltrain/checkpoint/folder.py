"""A model's folder, local or from the Hugging Face hub."""

import copy
import glob
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from vltrain.checkpoint.hub import download, is_folder, reading, require_readable
from vltrain.checkpoint.quantisation import read_format
from vltrain.checkpoint.score_head import read_score_config
from vltrain.checkpoint.tensor_file import TensorFiles
from vltrain.checkpoint.weight_files import INDEX_ENDING, INDEX_FILE, WEIGHTS_FILE, candidates, no_weights, shards_in
from vltrain.errors import UserError, located
from vltrain.models.families import FAMILIES
from vltrain.models.heads import ScoreConfig
from vltrain.platform.lfs import refuse_lfs_pointer
from vltrain.platform.paths import typed_path

logger = logging.getLogger(__name__)

SETTINGS_FILE, ADAPTER_CONFIG_FILE = "vltrain.json", "adapter_config.json"
EXPORT_FORMAT = 1
_SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")  # not read beside a tokenizer.json
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
    *_SLOW_TOKENIZER_FILES,
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
INPUT_FILES = (*TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES, "generation_config.json")
MODEL_FILES = ("config.json", SETTINGS_FILE, *INPUT_FILES)
_GPTQ_FILE = "quantize_config.json"  # AutoGPTQ's own
_EXTRAS = (
    *(ADAPTER_CONFIG_FILE, "LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
    "*.py",  # copied into an export if the config names them, and never run
)

Files = Mapping[str, str | bytes | dict[str, Any]]
"""Text, bytes or JSON by file name. Laid over a folder, `ABSENT` hides its file."""
ABSENT = b""


class IsAdapter(UserError):
    """What was given as a model is an adapter."""


class NewToken(NamedTuple):
    text: str
    special: bool = False  # answers don't show it


class ModelFolder:
    """Opening one reads and checks its config. Weights are fetched only when asked for."""

    def __init__(self, model: str | Path, earlier_path: str | None = None, revision: str | None = None) -> None:
        """`earlier_path` is where a run first found it: that holds a hub id to its revision, which ends the path."""
        self.name = str(model)
        self.overlay: Files = {}
        self.new_tokens: Sequence[NewToken] = ()
        self.new_rows: Mapping[int, Sequence[int]] = {}  # by each new id, the tokens that spelt its text before
        local, earlier = typed_path(model), Path(earlier_path or "")
        if revision and is_folder(local):
            raise UserError(
                f"{self.name} is a local folder, and only a hub model has a revision ('{revision}'). Leave that out, "
                "or name the model by its hub id."
            )
        if earlier_path and not is_folder(local) and earlier.is_dir():
            local = earlier
        self._on_hub = not is_folder(local)
        revision = earlier.name if earlier.parent.name == "snapshots" else revision
        self.path = download(self.name, (*MODEL_FILES, _GPTQ_FILE), revision, _EXTRAS) if self._on_hub else local
        require_model_files(self.path, MODEL_FILES)
        self.raw_config, apart = self.read_json("config.json"), self.read_json(_GPTQ_FILE)
        with located(str(self.path / "config.json")):
            self._candidates = candidates(self.raw_config, apart)
        if self.has(ADAPTER_CONFIG_FILE):
            raise self._holds_an_adapter()
        if not self.raw_config:
            raise UserError(f"{self.name} has no config.json. Give a model's folder, such as a run's export/.")
        with located(str(self.path / "config.json")):
            model_type = self.raw_config.get("model_type")
            if not isinstance(model_type, str) or model_type not in FAMILIES:
                raise UserError(
                    f"model_type {model_type!r} is not supported. Use a model of type {', '.join(FAMILIES)}."
                )
            fallback = {"quantization_config": apart and {"quant_method": "gptq", **apart}}
            self.quantisation = read_format(self.raw_config) or read_format(fallback)
            self.family = FAMILIES[model_type]
            try:
                self.config = self.family.read(self.raw_config)
            except (LookupError, TypeError, ArithmeticError) as error:
                raise UserError(f"a value is missing or impossible ({error!r}). Restore the published file.") from None
        self.stored_rows = self.config.decoder.vocabulary  # of the embedding and the head in its files
        self.settings = self.read_json(SETTINGS_FILE)
        if self.settings.get("format", EXPORT_FORMAT) != EXPORT_FORMAT:
            raise UserError(
                f"{self.name} is an export of format {self.settings['format']}. Upgrade vltrain to open it."
            )
        self.has_new_head = False
        with located(str(self.path / "config.json")):
            head = read_score_config(self.raw_config, self.settings)
        if head:
            self.config = self.config.with_score(replace(head, bias=self._stores("score.bias")))

    def _holds_an_adapter(self) -> UserError:
        """Weights beside it may be its base or its merge. On the hub, transformers takes the base that it names."""
        if self.raw_config and not self._on_hub and any(map(self.has, self._candidates)):
            return UserError(
                f"{self.name} holds both a whole model and an adapter. If the adapter is merged into it already, "
                f"remove {ADAPTER_CONFIG_FILE}. Otherwise move the adapter's files to a folder of their own."
            )
        cure = "Merge it into its base with vltrain export, and name the result."
        if self._on_hub:
            cure = f"Fetch it with hf download --local-dir. {cure}"
        return IsAdapter(f"{self.name} is an adapter, and not a whole model. {cure}")

    @property
    def hub_revision(self) -> tuple[str, str] | None:
        """Its hub id and commit, if the folder is in the hub's cache."""
        path = self.path.absolute()
        kind, *name = path.parent.parent.name.split("--")
        return ("/".join(name), path.name) if (kind, path.parent.name) == ("models", "snapshots") and name else None

    @property
    def commit(self) -> str | None:
        """What its revision stood for, if it was opened by a hub id."""
        return self.path.name if self._on_hub else None

    def with_head(self, head: ScoreConfig) -> Self:
        """The same backbone under a score head. The stored one is kept if its outputs mean the same."""
        changed, stored = copy.copy(self), self.config.decoder.score
        changed.has_new_head = not (stored and head.continues(stored))
        keeps_bias = bool(stored and stored.bias and not changed.has_new_head)
        changed.config = self.config.with_score(replace(head, bias=keeps_bias))
        return changed

    def overlaid(self, files: Files, head: ScoreConfig | None = None) -> Self:
        """As an export with these files would be read, but for the layers, which stay this one's."""
        if not isinstance(files, dict) or not all(
            isinstance(content, (bytes, dict if name.endswith(".json") else str)) for name, content in files.items()
        ):
            raise UserError(f"its {SETTINGS_FILE} is damaged. Export it again.")
        changed = copy.copy(self)
        changed.overlay = {**self.overlay, **files}
        changed.raw_config, changed.settings = map(changed.read_json, ("config.json", SETTINGS_FILE))
        vars(changed).pop("generation_config", None)
        if not head and "config.json" in files:
            head = read_score_config(changed.raw_config, changed.settings)
        if head:
            changed.config = self.config.with_score(head)
        if "config.json" in files:
            rows = self.family.read(changed.raw_config).decoder.vocabulary
            changed.config = replace(changed.config, decoder=replace(changed.config.decoder, vocabulary=rows))
        return changed

    def with_vocabulary(self, rows: int) -> Self:
        """The same layers, between an embedding and a head of so many rows."""
        config = self.read_json("config.json")
        for part in filter(None, (config, config.get("text_config"))):
            if "vocab_size" in part or not part.get("text_config"):
                part["vocab_size"] = rows
        return self.overlaid({"config.json": config}, self.config.decoder.score)

    def _stores(self, tensor: str) -> bool:
        with suppress(UserError):  # loading reports it
            if (name := self._weights_or_index()).endswith(INDEX_ENDING):
                return tensor in self.read_json(name).get("weight_map", {})
            return tensor in TensorFiles(self.weight_files()).shapes
        return False

    def has(self, name: str) -> bool:
        with reading(path := self.path / name):
            return self.overlay[name] != ABSENT if name in self.overlay else path.is_file()

    def read_bytes(self, name: str) -> bytes:
        if name in self.overlay:
            return as_bytes(self.overlay[name])
        return read_bytes(self.path / name)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a file, or an empty one when the folder has no such file."""
        if name not in self.overlay:
            return read_json(self.path / name)
        return _parsed(self.read_bytes(name), name) if self.has(name) else {}

    def read_text(self, name: str) -> str | None:
        if not self.has(name):
            return None
        try:
            return self.read_bytes(name).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            raise UserError(f"the {name} of {self.name} is not UTF-8. Save it as that.") from None

    def chat_templates(self) -> list[str]:
        """The first is the model's. Beside a processor's, the tokenizer may have one for text alone."""
        found = [self.read_text("chat_template.jinja")]
        for name in ("chat_template.json", "tokenizer_config.json"):
            template = self.read_json(name).get("chat_template")
            if isinstance(template, list):
                template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
            found.append(template)
        return [str(template) for template in found if template]

    @property
    def has_tokenizer(self) -> bool:
        return any(map(self.has, ("tokenizer.json", "vocab.json", "tokenizer.model")))

    @contextmanager
    def tokenizer_folder(self) -> Iterator[Path]:
        """For transformers, which reads a tokenizer only from a folder."""
        if self.overlay.keys().isdisjoint(TOKENIZER_FILES):
            yield self.path
            return
        with TemporaryDirectory(prefix="vltrain-") as folder:
            for name in filter(self.has, ("config.json", *TOKENIZER_FILES)):
                Path(folder, name).write_bytes(self.read_bytes(name))
            yield Path(folder)

    def load_tokenizer(self) -> Any:
        """As transformers sets it up."""
        from transformers import AutoTokenizer, Qwen2Tokenizer

        if not self.has_tokenizer:
            raise UserError(f"{self.name} has no tokenizer.json. Copy the model's tokenizer files into it.")
        # MiniCPM-V's own tokenizer class is Qwen2's with some added properties.
        own_code = str(self.read_json("tokenizer_config.json").get("tokenizer_class")).startswith("MiniCPMV")
        try:
            with self.tokenizer_folder() as path:
                return (Qwen2Tokenizer if own_code else AutoTokenizer).from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # the loaders of the several file formats share no error type
            raise UserError(f"the tokenizer of {self.name} can't be read ({error}). Fetch its files again.") from None

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Older models keep these settings in config.json, where transformers looks if they have no file for them."""
        if stated := self.read_json("generation_config.json"):
            return stated
        from transformers import GenerationConfig

        names = vars(GenerationConfig()).keys() - {"transformers_version"}
        nested = {**(self.raw_config.get("text_config") or {}), "eos_token_id": None}  # the template ends a turn
        layers = (nested, self.raw_config)
        return {key: value for layer in layers for key, value in layer.items() if key in names and value is not None}

    @property
    def stored_dtype(self) -> str:
        return self.raw_config.get("dtype") or self.raw_config.get("torch_dtype") or "float32"

    def weight_files(self) -> list[Path]:
        """A run's earlier place in the hub's cache is read without the hub, unless it has lost its weights."""
        try:
            return self._weight_files()
        except UserError:
            if self._on_hub or self.hub_revision != (self.name, self.path.name):
                raise
        self.path, self._on_hub = ModelFolder(self.name, revision=self.path.name).path, True
        return self._weight_files()

    def _weight_files(self) -> list[Path]:
        name = self._weights_or_index()
        if not name.endswith(INDEX_ENDING):
            return [self.path / name]
        shards = shards_in(self.read_json(name), self.path / name)
        if missing := self._fetch(shards):
            raise UserError(
                f"{self.path / missing[0]} is missing: the folder has {len(shards) - len(missing)} of the "
                f"{len(shards)} shards that {name} lists. Its download or copy may have been interrupted, so repeat it."
            )
        return [self.path / shard for shard in shards]

    def _weights_or_index(self) -> str:
        for name in self._candidates:
            if not self._fetch([name]):
                if name == WEIGHTS_FILE and len(self._candidates) > 1 and self.has(INDEX_FILE):
                    _note_unread_index(self.path)
                return name
        raise no_weights(self.path, self._candidates)

    def _fetch(self, names: Sequence[str]) -> list[str]:
        """Gives those that are missing."""
        if self._on_hub:  # with a file that it has, or else the hub's client warns that nothing matched
            download(self.name, ["config.json", *map(glob.escape, names)], revision=self.path.name)
        require_readable(self.path, names)
        return [name for name in names if not self.has(name)]


@cache
def _note_unread_index(folder: Path) -> None:
    logger.warning(
        "%s has both %s and %s. As in transformers, the first is loaded. To load the shards, remove it.",
        *(folder, WEIGHTS_FILE, INDEX_FILE),
    )


def require_model_files(folder: Path, names: Sequence[str]) -> None:
    """Those that exist and would be read must be readable."""
    with reading(folder):
        unread = _SLOW_TOKENIZER_FILES if (folder / "tokenizer.json").is_file() else ()
    require_readable(folder, (name for name in names if name not in unread))


def as_bytes(content: str | bytes | dict[str, Any]) -> bytes:
    if isinstance(content, dict):
        content = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    return content.encode() if isinstance(content, str) else content


def read_bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes() if path.is_file() else ABSENT


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return _parsed(path.read_bytes(), path) if path.is_file() else {}


def _parsed(stored: bytes, path: str | Path) -> dict[str, Any]:
    refuse_lfs_pointer(stored, path)
    try:
        content = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content
