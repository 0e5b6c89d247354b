"""One serving process: its place among the ranks, and the commands that all of them carry out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.stored_adapter import StoredAdapter, adapter_faults
from vltrain.engine.options import EngineOptions
from vltrain.engine.pool_size import packed_capacity, pool_blocks, working_bytes
from vltrain.engine.runner import Adapter, Runner
from vltrain.engine.scoring import ANSWER_TOKENS_PER_PROMPT
from vltrain.errors import UserError
from vltrain.inputs.processors.base import Arrangement
from vltrain.parallel.mesh import ALONE, Group, Mesh
from vltrain.parallel.relay import Relay
from vltrain.platform.device import DTYPES, choose_dtype, claim_device
from vltrain.platform.host import reuse_freed_memory, share_cores


@dataclass(frozen=True)
class Plan:
    """What every rank is started with."""

    model: str
    options: EngineOptions
    adapters: Sequence[str]  # their folders; they are loaded before the pool takes what is left
    largest_image: Arrangement | None
    rendezvous: str  # a file


def serving_dtype(folder: ModelFolder, options: EngineOptions, device: torch.device) -> torch.dtype:
    return choose_dtype(options.dtype, DTYPES.get(folder.stored_dtype, torch.float32), device)


class Rank:
    """Neighbouring ranks form a stage, within which they are tensor-parallel."""

    def __init__(self, folder: ModelFolder, plan: Plan, number: int) -> None:
        self._folder, options, device = folder, plan.options, claim_device(number)
        share_cores(options.ranks)
        reuse_freed_memory()
        stage, place = divmod(number, options.tensor_parallel_size)
        store = dist.FileStore(plan.rendezvous, options.ranks) if options.ranks > 1 else None
        tensor = _private_group(store, f"stage {stage}", place, options.tensor_parallel_size, device)
        onward, back = (
            _private_group(store, f"{way} {place}", stage, options.pipeline_parallel_size, device)
            for way in ("onward", "back")
        )
        mesh = Mesh(tensor, pipeline=onward, whole_experts=options.enable_expert_parallel)
        model = Weights(folder, mesh).load(serving_dtype(folder, options, device), device)
        self.runner = runner = Runner(model, relay=Relay(onward, back))
        self.weight_bytes = sum(each.nbytes for each in model.parameters() if not each.is_meta)
        self.adapters = [self.add_adapter(number, path) for number, path in enumerate(plan.adapters, 1)]
        self.working_bytes = 0
        if not folder.config.decoder.score:
            self.working_bytes = working_bytes(runner, options, plan.largest_image)
            runner.make_pool(pool_blocks(runner, options, self.working_bytes))
        wanted = max(options.max_length(folder.config) + ANSWER_TOKENS_PER_PROMPT, options.max_num_batched_tokens)
        self.packed_capacity = packed_capacity(runner, options, wanted)

    def add_adapter(self, number: int, path: str) -> Adapter:
        stored = StoredAdapter(path, self._folder)
        with adapter_faults(path):
            self.runner.add_adapter(number, stored.over(self.runner.model))
        head = stored.folder.config.decoder.score
        return Adapter(number, path, stored.mixes, stored.changes_vision, stored.folder.overlay, head)

    def drop_adapter(self, number: int) -> None:
        self.runner.drop_adapter(number)

    def load_weights(self, model: str) -> None:
        try:
            self._folder = ModelFolder(model)
            Weights(self._folder, self.runner.model.mesh).load_into(self.runner.model)
        except UserError as error:  # they were checked before, so the files have changed since
            raise RuntimeError(f"the weights are only partly replaced: {error}") from None

    def count_experts(self, is_on: bool) -> np.ndarray | None:
        """Start afresh, or stop. Gives what this stage has counted so far, [layers, experts]."""
        config, counts = self.runner.model.config, self.runner.expert_counts
        if is_on and self.runner.model.mesh.tensor.rank == 0:  # its peers route the same tokens the same way
            shape = (len(config.decoder.blocks), config.experts)
            self.runner.expert_counts = torch.zeros(shape, dtype=torch.int64, device=self.runner.device)
        else:
            self.runner.expert_counts = None
        return None if counts is None else counts.cpu().numpy()


def _private_group(store: dist.Store | None, name: str, rank: int, size: int, device: torch.device) -> Group:
    """On loopback, unless the back end's own variable names an interface.

    It leaves torch's default group alone, which the caller's program or another engine may be using.
    """
    if size == 1 or store is None:
        return ALONE
    store = dist.PrefixStore(name, store)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return Group(rank, size, dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options()))
    gloo, create = dist.ProcessGroupGloo._Options(), dist.ProcessGroupGloo.create_device  # type: ignore[attr-defined]
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    gloo._devices = [create(interface=interface) if interface else create(hostname="127.0.0.1")]
    return Group(rank, size, dist.ProcessGroupGloo(store, rank, size, gloo))
