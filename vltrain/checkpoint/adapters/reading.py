"""Read a PEFT adapter, and lay it over a loaded model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from vltrain.checkpoint.adapters.factors import Update, Updates, by_part, factor_value, lora_for
from vltrain.checkpoint.adapters.input_files import SWIFT_FILE, listed_files, own_files
from vltrain.checkpoint.adapters.lora import MAGNITUDE, divisor
from vltrain.checkpoint.adapters.token_rows import StoredRows, base_value, check_rows, set_rows, take_rows
from vltrain.checkpoint.adapters.vocabulary import with_own_vocabulary, with_vocabulary_lora_merged
from vltrain.checkpoint.adapters.writing import ADAPTER_FORMAT, CONFIG_FILE, PREFIX, TENSORS_FILE
from vltrain.checkpoint.folder import INPUT_FILES, SETTINGS_FILE, ModelFolder, read_json
from vltrain.checkpoint.hub import download, is_folder, require_readable
from vltrain.checkpoint.loading import is_finite, read_piece, some_of
from vltrain.checkpoint.names import Piece, Stored, part_path, stored_tensors
from vltrain.checkpoint.new_tokens import listed_tokens, with_new_tokens
from vltrain.errors import UserError, located
from vltrain.layers.linear import LORA_PARAMETERS
from vltrain.models.family import Names
from vltrain.models.heads import ScoreConfig
from vltrain.models.model import Model
from vltrain.platform.device import dtype_name
from vltrain.platform.paths import typed_path

# Each of these changes what the factors mean, and some leave no trace in the tensors' names.
_NOT_IMPLEMENTED = (
    *("use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config"),
)
_WRAPPERS = re.compile(rf"(\.token_adapter)?\.base_layer(?=\.(weight|bias)$)|(?<={MAGNITUDE})\.weight$")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


def find_adapter(name: str) -> Path:
    """A local folder, or else a hub id."""
    local, files = typed_path(name), (CONFIG_FILE, TENSORS_FILE, SETTINGS_FILE)
    folder = local if is_folder(local) else download(name, (*files, *INPUT_FILES, SWIFT_FILE))
    require_readable(folder, files)
    return folder


@contextmanager
def adapter_faults(path: str) -> Iterator[None]:
    """Its files may hold anything, and a running server must outlive whatever that makes fail."""
    with located(f"the adapter {path}"):
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"it can't be loaded ({error!r:.200}). Check its files, and the free memory.") from None


class StoredAdapter:
    """An adapter's tensors, each matched to the weight that it changes. One that matches none is an error."""

    def __init__(self, path: str, base: ModelFolder, name: str | None = None) -> None:
        """`name` is for messages, where the user gave another than its `path`."""
        folder = find_adapter(path)
        with adapter_faults(name or path):
            self.config, self._tensors = _read_config(folder), _read_tensors(folder / TENSORS_FILE)
            settings = read_json(folder / SETTINGS_FILE)
            if settings.get("format", ADAPTER_FORMAT) != ADAPTER_FORMAT:
                raise UserError(f"it has format {settings['format']}. Upgrade vltrain to open it.")
            files = listed_files(folder, settings) if settings else own_files(folder, base)
            self.settings, rows = settings, base.config.decoder.vocabulary
            base = with_new_tokens(base, listed_tokens(base.overlaid(files).settings)) if settings else base
            self._tensors = with_vocabulary_lora_merged(self._tensors, base, self._scale)
            self.folder = with_own_vocabulary(self._tensors, self._with_own_head(base.overlaid(files)), base)
            skeleton = Model(self.folder.config)
            readings = [(self._match(skeleton, names), names) for names in base.family.layouts]
            best, self._names = min(readings, key=lambda each: len(each[0][-1]))
            self.updates, self._whole, self.rows, unmatched = best
            if unmatched or not self._tensors:
                raise UserError(
                    f"{some_of(unmatched) or 'it'} fits no linear layer or weight of {base.name}. Use the model "
                    "that it was trained on, or merge it first."
                )
            self._check_whole_parameters(skeleton, base)
            check_rows(self.rows, self.config, skeleton.config.decoder)
        changed = {*_parameters_of(self._whole), *self.updates}
        self.changes_vision = any(not name.startswith("decoder.") for name in changed)
        # One that only adds factors and token rows to the decoder can share a pass with others.
        replaces = any(name.startswith("decoder.") for name in _parameters_of(self._whole))
        self.mixes = not replaces and self.folder.config.decoder.vocabulary == rows

    def _with_own_head(self, folder: ModelFolder) -> ModelFolder:
        """Another tool's adapter doesn't name its head's outputs."""
        weight, head = self._tensors.get("score.weight"), folder.config.decoder.score
        if weight is None or weight.dim() != 2 or not len(weight):
            return folder
        if not head or len(head.labels) != len(weight):
            labels = tuple(f"LABEL_{index}" for index in range(len(weight)))
            head = ScoreConfig(labels, "reward" if len(labels) == 1 else "single_label")
        return folder.overlaid({}, replace(head, bias="score.bias" in self._tensors))

    def _match(self, skeleton: Model, names: Names) -> tuple[Updates, list[Stored], dict[str, StoredRows], list[str]]:
        left, updates, whole = dict(self._tensors), defaultdict(list), []
        rows = take_rows(left, self.config, skeleton.config.decoder, names)
        may_be_apart = any(".experts.#." in name for each in self.folder.family.layouts for name in each.values())
        linears = {f"{path}.weight" for path, _ in skeleton.linears()}
        for name, target in stored_tensors(skeleton, names).items():
            if name in left and left[name].shape == target.shape:
                del left[name]
                whole.append(target)
            if not target.kernel and target.pieces[0].parameter in linears and (found := self._take(left, target)):
                may_be_blocks = found.b.dim() == 3 and found.rank != self.config.get("r") and may_be_apart
                for part, update in by_part(found, target, may_be_blocks):
                    updates[part].append(update)
        return dict(updates), whole, rows, sorted(left)

    def _take(self, tensors: dict[str, Tensor], target: Stored) -> Update | None:
        """Removes its factors from the `tensors`, if they are there and fit."""
        name, module, (*experts, outputs, inputs) = target.name, target.name.rpartition(".")[0], target.joined_shape
        # PEFT wraps the module that holds stacked experts, once for each stack. The shapes tell them apart.
        for prefix in (module, f"{module}.base_layer"):
            keys = [f"{prefix}.{leaf}" for leaf in ("lora_A.weight", "lora_B.weight", MAGNITUDE)]
            a, b, magnitude = map(tensors.get, keys)
            if a is None or b is None or a.dim() != 2 or not a.numel() or len(a) % math.prod(experts):
                continue
            if (a.shape[1], *b.shape) != (inputs, outputs, len(a)):
                continue
            if getattr(magnitude, "shape", None) != ((outputs,) if self.config.get("use_dora") else None):
                raise UserError(f"{keys[-1]} doesn't go with use_dora in {CONFIG_FILE}. Save the adapter again.")
            for key in keys:
                tensors.pop(key, None)
            if experts:
                a = rearrange(a, "(experts rank) i -> experts rank i", experts=experts[0])
                b = rearrange(b, "o (rank experts) -> experts o rank", experts=experts[0])
            scale = self._scale(name if experts or self._targets_parameter(name) else module, rank=b.shape[-1])
            return Update(a, b, scale, magnitude)
        return None

    def _targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.config.get("target_parameters") or ())

    def _scale(self, target: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        try:
            own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", target))
            alpha = float(next(own, self.config.get("lora_alpha", 8)))
        except (re.error, AttributeError, TypeError, ValueError):
            alpha = math.nan
        if not abs(alpha) < 1e9:
            raise UserError(f"lora_alpha or alpha_pattern in {CONFIG_FILE} can't be read. Restore the file.")
        return alpha / divisor(rank, bool(self.config.get("use_rslora")))

    def _check_whole_parameters(self, skeleton: Model, base: ModelFolder) -> None:
        """What it replaces, it must replace wholly. A part would go stale when the base's weights are updated."""
        replaced = _parameters_of(self._whole)
        present = {name for name, _ in Model(base.config).named_parameters(remove_duplicate=False)}
        missing = [
            name
            for name, target in stored_tensors(skeleton, self._names).items()
            if name not in self._tensors
            and any(piece.parameter in replaced or piece.parameter not in present for piece in target.pieces)
        ]
        if missing:
            raise UserError(
                f"it lacks {some_of(missing)}, which belong with the weights that it holds. Merge it first."
            )

    def check_range(self, dtype: torch.dtype) -> None:
        values = [(target.name, self._tensors[target.name]) for target in self._whole]
        values += [(path, rows.values) for path, rows in self.rows.items()]
        factors = (
            (part, value)
            for part, own in self.updates.items()
            for update in own
            for value in (update.a, update.b.float() * max(1, abs(update.scale)), update.magnitude)
            if value is not None
        )
        if faulty := sorted({name for name, value in chain(values, factors) if not is_finite(value.to(dtype))}):
            raise UserError(
                f"its values for {some_of(faulty)} overflow {dtype_name(dtype)}. Check lora_alpha, or serve it with a "
                "wider --dtype."
            )

    def over(self, base: Model) -> Model:
        """This rank's share, as a view that has the base's storage for all that the adapter leaves alone."""
        own = self.folder.config.decoder
        decoder = replace(base.config.decoder, vocabulary=own.vocabulary, score=own.score, tied=False)
        view, like = Model(replace(base.config, decoder=decoder), base.mesh), base.decoder.norm.weight
        self.check_range(like.dtype)
        whole = self.whole_in(view)
        for name, _ in list(view.named_parameters()):
            if view.holds(name) and name in whole:
                view.set_parameter(name, self.whole_value(view, name, whole[name]).to(like))
            elif view.holds(name):
                view.set_parameter(name, base_value(base, view, name))
        for path, linear in view.linears():
            parts = {part: found for part in linear.outputs if (found := self.updates.get(part_path(path, part)))}
            if parts and view.holds(f"{path}.weight"):
                linear.add_lora(lora_for(parts, bool(self.config.get("use_dora"))))
                for name in (f"{path}.{leaf}" for leaf in LORA_PARAMETERS if getattr(linear, leaf) is not None):
                    view.set_parameter(name, factor_value(self.updates, view, name).to(like))
        set_rows(view, self.rows, like)
        return view

    def whole_in(self, model: Model) -> dict[str, list[tuple[Stored, Piece]]]:
        """The parameters that it replaces, with their sources. Which projections are fused depends on the layout."""
        stored, found = stored_tensors(Model(model.config, model.mesh), self._names), defaultdict(list)
        for target in (stored[each.name] for each in self._whole if each.name in stored):
            for piece in target.pieces:
                found[piece.parameter].append((target, piece))
        return dict(found)

    def whole_value(self, model: Model, parameter: str, sources: Sequence[tuple[Stored, Piece]]) -> Tensor:
        value = torch.zeros(model.get_parameter(parameter).shape)
        for target, piece in sources:
            read_piece(value, target, piece, lambda key, at: self._tensors[key][at])
        return value


def _parameters_of(targets: Sequence[Stored]) -> set[str]:
    return {piece.parameter for target in targets for piece in target.pieces}


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise UserError(
            f"it has no {CONFIG_FILE} of peft_type LORA. Give a LoRA adapter's folder, such as a run's adapter/."
        )
    for key in _NOT_IMPLEMENTED:
        if config.get(key):
            raise UserError(f"{key} is not implemented. Merge the adapter into its model, and use that.")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UserError(
            f"init_lora_weights is {start!r}, which changes the model's own weights too. Merge the adapter."
        )
    return config


def _read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        stored = load(file.read_bytes())  # not mapped: the file may be overwritten while it is served
    except (SafetensorError, OSError) as error:
        raise UserError(f"{file.name} is missing or damaged ({error}). Save the adapter as safetensors.") from None
    faulty = [name for name, value in stored.items() if not (value.is_floating_point() and is_finite(value.float()))]
    if faulty:
        raise UserError(f"{some_of(faulty)} must hold finite floating-point numbers. Save the adapter again.")
    return {_WRAPPERS.sub("", name.removeprefix(PREFIX)): value for name, value in stored.items()}
