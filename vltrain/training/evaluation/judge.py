"""A reward model as a metric for another run's answers."""

import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.hub import is_folder
from vltrain.checkpoint.runs.stored import find_run
from vltrain.checkpoint.runs.trained import TrainedFolder, TrainedModel, weights_of
from vltrain.data.packing import Segment
from vltrain.engine.core.grammar import GrammarCompiler
from vltrain.engine.core.messages import Overflow
from vltrain.engine.frontend.scoring import Pooled, pool
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.options import EngineOptions
from vltrain.engine.sync_engine import SyncEngine
from vltrain.engine.worker.runner import ModelInput
from vltrain.engine.worker.worker import Worker
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation, Turn
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.media_encoder import FeatureCache
from vltrain.models.model import Model
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.parallel.mesh import Group, Mesh
from vltrain.platform.device import DTYPES, choose_dtype, memory
from vltrain.platform.paths import typed_path
from vltrain.training.distributed.world import World, ranks_on_host
from vltrain.training.evaluation.readable import Readable
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.identity import file_digest

logger = logging.getLogger(__name__)

_ANSWERS_AT_ONCE = 16  # each holds its pixels


def open_judge(model: str) -> ModelFolder:
    """An export, a checkpoint, or a run that has finished."""
    run, path = find_run(named := typed_path(model)) or (None, named)
    if run and run.folder.samefile(named) and run.facts.get("finished") and is_folder(run.folder / "export"):
        folder = ModelFolder(run.folder / "export")
    elif run and run.step and path.samefile(named):
        folder = TrainedFolder(TrainedModel(run.step, run.base()))
    elif run:  # ranks that open it a moment apart could get different steps
        raise UserError(f"{model} is no finished run with an export. Name one of its checkpoints.")
    else:
        folder = ModelFolder(model)
    if not (head := folder.config.decoder.score) or not head.is_reward:
        raise UserError(f"{model} is not a reward model. Name a run with task: reward.")
    return folder


def judge_of(recipe: Recipe) -> ModelFolder | None:
    """None unless its evaluations have answers to score."""
    has_answers = recipe.data.validates and recipe.task_class.generates
    return open_judge(recipe.eval.reward_model) if recipe.eval.reward_model and has_answers else None


def judge_mesh(folder: ModelFolder, peers: Group) -> Mesh:
    """Tensor-parallel peers divide it, if its heads allow."""
    return Mesh(peers) if folder.config.decoder.splits_over(peers.size) else Mesh()


class Judge:
    """It takes its inputs as its own server would, and has its weights on a GPU only while it scores."""

    def __init__(self, model: str, world: World, max_tokens: int) -> None:
        folder, self._device, self._max_tokens = open_judge(model), world.device, max_tokens
        self._weights, self._pipeline = weights_of(folder, judge_mesh(folder, world.mesh.tensor)), Pipeline(folder)
        self._dtype = DTYPES[choose_dtype("auto", DTYPES.get(folder.stored_dtype, torch.float32), world.device).name]
        self.bytes = self._dtype.itemsize * sum(each.numel() for each in self._weights.skeleton.parameters())
        self.max_length = folder.config.decoder.max_length
        self._weights.log_skipped()
        self._on_host: dict[str, Weight] = {}
        self._served = ServedModel.of(self._pipeline, GrammarCompiler(), self.max_length)

    @cached_property
    def fingerprint(self) -> str:
        folder = self._pipeline.folder
        return ascii((self._pipeline.fingerprint, folder.settings, list(map(file_digest, folder.weight_files()))))

    def check(self, question: Conversation, answer_tokens: int) -> None:
        """Before training: the question, with room for an answer of about that length."""
        self._pooled(question, Turn("assistant", ("",)), self.max_length - answer_tokens)

    def __call__(self, answered: Mapping[int, tuple[str, Conversation, Turn]], readable: Readable) -> dict[int, float]:
        """For each record's place, question and answer."""

        def load(index: int) -> Pooled:
            where, question, answer = answered[index]
            with located(where):
                # An answer is held to the limit already, and one that runs on is no reason to lose the run.
                pooled = self._pooled(question, answer, sys.maxsize)
                for item in pooled.media:
                    item.load()
            return pooled

        engine = SyncEngine(Worker(self._on_device(), EngineOptions()), self._pipeline, FeatureCache(0))
        indices, rewards = list(answered), dict[int, float]()
        for start in range(0, len(indices), _ANSWERS_AT_ONCE):
            if some := readable.read(indices[start : start + _ANSWERS_AT_ONCE], load):
                rewards |= zip(some, self._rewards(engine, list(some.values())), strict=True)
        return rewards

    def _on_device(self) -> Model:
        """The weights are read once and kept on the host, unless they would take over half of its free memory."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device)

        weights, host = self._weights, torch.device("cpu")
        has_room = self.bytes <= memory(host)[0] // (2 * ranks_on_host())
        model = Model(weights.folder.config, weights.mesh)
        for name, _ in weights.skeleton.named_parameters():
            value = self._on_host[name] if name in self._on_host else weights.held(name, self._dtype, host)
            if has_room:
                self._on_host[name] = value
            model.set_parameter(name, value.changed(moved) if isinstance(value, Quantised) else moved(value))
        return model

    def _rewards(self, engine: SyncEngine, sequences: list[Pooled]) -> list[float]:
        def run(segments: list[Segment]) -> torch.Tensor:
            return engine.run(ModelInput(segments, wanted="scores"), engine.served)

        try:
            return [float(logit) for logit in pool(sequences, self._max_tokens, run)]
        except Overflow:
            logger.warning("The reward model's scores are not finite, so eval/reward has no value.")
            return [math.nan] * len(sequences)

    def _pooled(self, question: Conversation, answer: Turn, max_length: int) -> Pooled:
        served = replace(self._served, max_input=max_length)
        first = replace(question[0], is_from_record=False)  # so that it gets the judge's own system prompt
        return Pooled.of([first, *question[1:], answer], served, is_scored=True)
