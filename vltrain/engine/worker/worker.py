"""A runner with its KV pool and its graphs, over a model that is loaded already."""

from collections.abc import Callable, Sequence

from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.graphs import reason_to_stay_eager
from vltrain.engine.worker.pool_size import least_of_ranks, pool_blocks
from vltrain.engine.worker.runner import Runner
from vltrain.models.model import Model
from vltrain.ops.kernels import Kernels
from vltrain.parallel.relay import Relay
from vltrain.platform.device import choose_collectives, memory


def _fifth_of_free_memory(runner: Runner) -> int:
    return memory(runner.device)[0] // 5


class Worker:
    """The ranks that share a model each build theirs at the same time. A model with a score head needs no pool."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        working_bytes: Callable[[Runner], int] = _fifth_of_free_memory,
        adapters: Sequence[Model] = (),
        relay: Relay | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        """`working_bytes` says what the pool must leave for the largest pass. `adapters` are numbered from 1."""
        self.options, self.runner = options, Runner(model, relay=relay, kernels=kernels)
        self.weight_bytes = model.quantised_bytes + sum(each.nbytes for each in model.parameters() if not each.is_meta)
        self.working_bytes = 0
        self.eager_reason: str | None = None  # why decoding steps are not replayed
        for number, adapted in enumerate(adapters, 1):
            self.runner.add_adapter(number, adapted)
        if model.config.decoder.score:
            return
        self.working_bytes = working_bytes(self.runner)
        self.runner.make_pool(pool_blocks(self.runner, options, self.working_bytes))
        reason = self._own_eager_reason()
        if least_of_ranks(self.runner, not reason):
            self.runner.replay_decoding(options.max_length(model.config))
        else:
            self.eager_reason = reason or "another rank's are"

    def _own_eager_reason(self) -> str | None:
        options, runner = self.options, self.runner
        if options.enforce_eager:
            return "it was asked for"
        collectives = choose_collectives(options.collectives, runner.device, options.pipeline_parallel_size > 1)
        return reason_to_stay_eager(runner.kernels, runner.model.mesh, collectives.name)
