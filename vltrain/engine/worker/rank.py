"""One serving process: its place among the ranks, and the commands that all of them carry out."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from vltrain.checkpoint.adapters.reading import StoredAdapter, adapter_faults
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.runs.trained import weights_of
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.pool_size import packed_capacity, working_bytes
from vltrain.engine.worker.runner import Adapter, Runner
from vltrain.engine.worker.weight_update import WeightUpdate, update_faults
from vltrain.engine.worker.worker import Worker
from vltrain.errors import UserError
from vltrain.inputs.processors.base import Arrangement
from vltrain.ops.kernels import choose_kernels
from vltrain.parallel.mesh import ALONE, Group, Mesh
from vltrain.parallel.relay import Relay
from vltrain.platform.device import DTYPES, Choice, choose_collectives, choose_dtype, claim_device, describe, dtype_name
from vltrain.platform.host import reuse_freed_memory, share_cores

logger = logging.getLogger(__name__)

ANSWER_TOKENS_PER_PROMPT = 16384  # in one pass for scores; beyond it the prompt is run again, which bounds the memory


@dataclass(frozen=True)
class RankConfig:
    """What every rank is started with."""

    model: str
    options: EngineOptions
    adapters: Sequence[str]  # their folders; they are loaded before the pool takes what is left
    largest_image: Arrangement | None
    rendezvous: str  # a file


def serving_dtype(stored: str, asked: str, overrides: str, device: torch.device) -> Choice:
    preferred = DTYPES.get(stored, torch.float32)
    may_widen = asked == "auto" and preferred == torch.bfloat16 and device.type == "cpu"
    widens = may_widen and choose_kernels(device, preferred, overrides).picks["matmul"].backend == "cpp"
    return choose_dtype(asked, preferred, device, widens)


class Rank:
    """Neighbouring ranks form a stage, within which they are tensor-parallel."""

    def __init__(self, folder: ModelFolder, config: RankConfig, number: int) -> None:
        self._folder, options, device = folder, config.options, claim_device(number)
        self._options = options
        self._update: WeightUpdate | None = None
        share_cores(options.ranks)
        reuse_freed_memory()
        dtype = serving_dtype(folder.stored_dtype, options.dtype, options.kernels, device)
        kernels = choose_kernels(device, DTYPES[dtype.name], options.kernels)
        collectives = choose_collectives(options.collectives, device, options.pipeline_parallel_size > 1)
        logger.info("%s. Dtype: %s. Kernels: %s.", describe(device), dtype, kernels.summary())
        if options.ranks > 1:
            logger.info("Collectives: %s.", collectives)
        stage, place = divmod(number, options.tensor_parallel_size)
        store = dist.FileStore(config.rendezvous, options.ranks) if options.ranks > 1 else None
        tensor = _private_group(store, f"stage {stage}", place, options.tensor_parallel_size, collectives.name)
        onward, back = (
            _private_group(store, f"{way} {place}", stage, options.pipeline_parallel_size, collectives.name)
            for way in ("onward", "back")
        )
        mesh = Mesh(tensor, pipeline=onward, whole_experts=options.enable_expert_parallel)
        weights = weights_of(folder, mesh, options.quantization)
        model, self._quantised = weights.load(kernels.dtype, device), weights.quantised
        self.runner = Runner(model, relay=Relay(onward, back), kernels=kernels)
        self.adapters = [self.add_adapter(index, path) for index, path in enumerate(config.adapters, 1)]
        measure = partial(working_bytes, options=options, image=config.largest_image)
        self.worker = Worker(model, options, measure, self.runner)
        if model.quantised_bytes:
            scheme = folder.quantisation.method if folder.quantisation else options.quantization
            logger.info("Quantisation: %s. This rank's weights take %.0f MB.", scheme, self.worker.weight_bytes / 1e6)
        if self.worker.eager_reason:
            logger.info("Decoding steps are eager, as %s.", self.worker.eager_reason)
        wanted = max(options.max_length(folder.config) + ANSWER_TOKENS_PER_PROMPT, options.max_num_batched_tokens)
        self.packed_capacity = packed_capacity(self.runner, options, wanted)

    def add_adapter(self, number: int, path: str) -> Adapter:
        stored = StoredAdapter(path, self._folder)
        with adapter_faults(path):
            self.runner.add_adapter(number, stored.over(self.runner.model))
        head = stored.folder.config.decoder.score
        return Adapter(number, path, stored.mixes, stored.changes_vision, stored.folder.overlay, head)

    def drop_adapter(self, number: int) -> None:
        self.runner.drop_adapter(number)

    def open_weights(self, folder: ModelFolder) -> Weights:
        """Refuses those that can't take the place of the model's."""
        name, runner, options = folder.name, self.runner, self._options
        if folder.config != runner.model.config:
            raise UserError(f"{name} has another architecture than the model being served. Start a new server.")
        dtype = serving_dtype(folder.stored_dtype, options.dtype, options.kernels, runner.device).name
        if DTYPES[dtype] != runner.dtype:
            raise UserError(
                f"{name} would be served in {dtype}, but this server runs in {dtype_name(runner.dtype)}. "
                "Start it with a --dtype."
            )
        options.check_quantisation(folder, runner.device)
        weights = Weights(folder, runner.model.mesh, options.quantization)
        if weights.quantised != self._quantised:
            raise UserError(f"{name} has other layers quantised than the model being served. Start a new server.")
        return weights

    def read_weights(self, model: str) -> None:
        """Changes nothing yet, since another rank may refuse its share."""
        with update_faults(model):
            self._update = WeightUpdate(self.open_weights(ModelFolder(model)), self.runner.model, self._options.ranks)

    def discard_weights(self) -> None:
        self._update = None

    def swap_weights(self) -> None:
        assert self._update
        self._update.apply()
        self.runner.note_new_weights()
        self._folder, self._update = self._update.folder, None
        if self.runner.graphs and self.runner.model.quantised_bytes:  # they point at the old storage
            self.runner.replay_decoding(self._options.max_length(self._folder.config))

    def count_experts(self, is_on: bool) -> np.ndarray | None:
        """Start afresh, or stop. Gives what this stage has counted so far, [layers, experts]."""
        config, counts = self.runner.model.config, self.runner.expert_counts
        if is_on:  # on every rank, since counting keeps a step from being replayed
            shape = (len(config.decoder.blocks), config.experts)
            self.runner.expert_counts = torch.zeros(shape, dtype=torch.int64, device=self.runner.device)
        else:
            self.runner.expert_counts = None
        is_copy = self.runner.model.mesh.tensor.rank > 0  # peers route the same tokens the same way
        return None if counts is None or is_copy else counts.cpu().numpy()


def _private_group(store: dist.Store | None, name: str, rank: int, size: int, collectives: str) -> Group:
    """On loopback, unless the back end's own variable names an interface.

    It leaves torch's default group alone, which the caller's program or another engine may be using.
    """
    if size == 1 or store is None:
        return ALONE
    store = dist.PrefixStore(name, store)
    if collectives == "nccl":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return Group(rank, size, dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options()))
    if collectives != "gloo":
        raise UserError(f"the server can't connect ranks with {collectives}. Use one rank.")
    gloo, create = dist.ProcessGroupGloo._Options(), dist.ProcessGroupGloo.create_device  # type: ignore[attr-defined]
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    gloo._devices = [create(interface=interface) if interface else create(hostname="127.0.0.1")]
    return Group(rank, size, dist.ProcessGroupGloo(store, rank, size, gloo))
