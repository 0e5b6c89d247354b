"""The models that a service answers as: its own, and one for each adapter. Both can change while it serves."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from vltrain.checkpoint.adapters.base import ServedBase, TrainedOn
from vltrain.checkpoint.adapters.opening import OpenedAdapter
from vltrain.checkpoint.adapters.reading import StoredAdapter, adapter_faults
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import some_of
from vltrain.checkpoint.runs.trained import TrainedFolder
from vltrain.engine.core.engine_core import Core
from vltrain.engine.frontend.generation_config import GenerationConfig
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.loop import Loop
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.largest_pass import largest_image
from vltrain.engine.worker.rank import Rank
from vltrain.engine.worker.ranks import Ranks
from vltrain.engine.worker.runner import Adapter
from vltrain.engine.worker.weight_update import update_faults
from vltrain.errors import UnknownModel, UserError, suggestion
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import Arrangement, MediaSettings
from vltrain.platform.paths import typed_path


def open_pipeline(folder: ModelFolder, options: EngineOptions, keeps_template: bool = False) -> Pipeline:
    path = None if keeps_template else options.chat_template
    try:
        template = typed_path(path).read_text("utf-8-sig") if path else None
    except (OSError, ValueError) as error:
        raise UserError(f"the chat template can't be read ({error}). Name a Jinja file.") from None
    pipeline = Pipeline(folder, MediaSettings(options.max_image_tokens), template)
    if not folder.config.decoder.score:
        GenerationConfig.read(folder)
    return pipeline


def open_adapter(path: str | Path, base: ModelFolder, options: EngineOptions) -> OpenedAdapter:
    """One to be served beside the model."""
    if isinstance(base, TrainedFolder) and not options.allow_other_base:
        raise UserError(
            f"{base.name} is a checkpoint of full tuning, which is no adapter's base. Export it, and serve that."
        )
    return OpenedAdapter(path, base)


def largest_input(pipeline: Pipeline, adapters: Sequence[str], options: EngineOptions) -> Arrangement | None:
    """Of the model and of its adapters, whose runs may have allowed larger images. A bad adapter is refused here."""
    base, processors = pipeline.processor, [pipeline.processor]
    for path in adapters:
        folder = StoredAdapter(path, pipeline.folder).folder
        with adapter_faults(path):
            processors.append(type(base)(folder, base.vocabulary, base.settings))
    max_length = options.max_length(pipeline.folder.config)
    return largest_image(processors, min(max_length, options.kv_cache_tokens or max_length))


class Catalog:
    def __init__(
        self, base: ServedModel, weights: ServedBase, options: EngineOptions, ranks: Ranks, core: Core, loop: Loop
    ) -> None:
        """An adapter that the ranks hold beyond the `lora_modules` is the model that was asked for."""
        self.base, self.adapters = base, dict[str, ServedModel]()  # replaced and never changed, so readers need no lock
        self._weights, self._options, self._ranks, self._core, self._loop = weights, options, ranks, core, loop
        self._numbers, self._changing = count(len(ranks.first.adapters) + 1), threading.Lock()
        self._plain = base
        for name in options.lora_modules:
            self._add(name, ranks.first.adapters.pop(0))
        if ranks.first.adapters:
            self.base = _with_adapter(base, ranks.first.adapters.pop(), {}, options, is_the_model=True)

    def expect_updates(self) -> None:
        self._weights.remember()

    def adapter(self, name: str) -> ServedModel:
        if (served := self.adapters.get(name)) is None:
            cure = suggestion(name, self.adapters) if self.adapters else "None is loaded."
            raise UnknownModel(f"there is no adapter '{name[:200]}'. {cure}", "model")
        return served

    def load_adapter(self, name: str, path: str, replaces: bool = False) -> None:
        with self._changing:
            if name in self.adapters and not replaces:
                raise UserError(f"an adapter '{name}' is loaded already. Unload it first, or set load_inplace.")
            opened = open_adapter(path, self._plain.pipeline.folder, self._options)
            number, folder = next(self._numbers), str(opened.path)
            try:
                adapter = self._loop.call(partial(self._ranks.command, Rank.add_adapter, number, folder))[0]
                if not self._options.allow_other_base:
                    self._weights.check(TrainedOn(name, folder))
            except UserError:
                _drop(self._loop, self._ranks, number)
                raise
            self._add(name, adapter)

    def _add(self, name: str, adapter: Adapter) -> None:
        # Requests under way keep it, so its weights go when the last of them has ended.
        weakref.finalize(adapter, _drop, self._loop, self._ranks, adapter.number).atexit = False
        self.adapters = {**self.adapters, name: _with_adapter(self._plain, adapter, self.adapters, self._options)}

    def unload_adapter(self, name: str) -> None:
        with self._changing:
            self.adapter(name)
            self.adapters = {other: served for other, served in self.adapters.items() if other != name}

    def check_weights(self, model: str) -> None:
        """All that can be refused without reading the weights whole."""
        with update_faults(model):
            self._ranks.first.open_weights(folder := ModelFolder(model))
            self._replacement(folder)

    def _replacement(self, folder: ModelFolder) -> tuple[Pipeline, ServedBase]:
        if self.base is not self._plain:
            raise UserError("this server's model is an adapter. Start a new server, or one for the adapter's base.")
        pipeline, weights = open_pipeline(folder, self._options), self._weights.replaced_by(folder)
        names = [] if self._options.allow_other_base else list(map(repr, self.adapters))
        if names and weights.fingerprint != self._weights.fingerprint:
            raise UserError(
                f"{folder.name} has other weights than the base model of the adapter {some_of(names)}. "
                "Unload the adapters first, or start the server with --allow-other-base."
            )
        return pipeline, weights

    def load_weights(self, model: str) -> None:
        """On all ranks or on none. The caller sees to it that no request is under way."""
        with self._changing:
            with update_faults(model):  # the files may have changed during the wait for those requests
                pipeline, weights = self._replacement(ModelFolder(model))
                weights.remember()
            version = self.base.weights_version + 1
            base = replace(self.base.with_pipeline(pipeline), weights_version=version)
            adapters: dict[str, ServedModel] = {}
            for name, served in self.adapters.items():
                adapters[name] = _with_adapter(base, served.adapter, adapters, self._options)
            self._loop.call(partial(self._swap_weights, model))
            self.base, self._plain, self.adapters, self._weights = base, base, adapters, weights

    def _swap_weights(self, model: str) -> None:
        try:
            self._ranks.command(Rank.read_weights, model)
        except UserError:
            self._ranks.command(Rank.discard_weights)
            raise
        self._ranks.command(Rank.swap_weights)
        self._core.reset_caches()


def _drop(loop: Loop, ranks: Ranks, number: int) -> None:
    loop.post(partial(ranks.command, Rank.drop_adapter, number))


def _with_adapter(
    base: ServedModel,
    adapter: Adapter,
    others: dict[str, ServedModel],
    options: EngineOptions,
    is_the_model: bool = False,
) -> ServedModel:
    """It prepares its inputs as its run did. Adapters that do so alike share a tokenizer.

    The option `chat_template` replaces the model's template, and not one that an adapter beside it has brought.
    """
    for other in (base, *others.values()):
        folder = other.pipeline.folder
        if (folder.overlay, folder.config.decoder.score) == (adapter.files, adapter.head):
            return replace(other, adapter=adapter)
    with adapter_faults(adapter.path):
        folder = base.pipeline.folder.overlaid(adapter.files, adapter.head)
        has_own_template = folder.chat_templates()[:1] != base.pipeline.folder.chat_templates()[:1]
        pipeline = open_pipeline(folder, options, has_own_template and not is_the_model)
    return replace(base.with_pipeline(pipeline), adapter=adapter)
