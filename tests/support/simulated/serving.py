"""A server's ranks and core, driven step by step on the caller's thread: on simulated GPUs, or else on the CPU."""

import queue
from collections import defaultdict

from tests.support.models.ours import prompt
from tests.support.simulated.host import on_simulated_gpus
from vltrain.checkpoint.folder import ModelFolder
from vltrain.engine.frontend.catalog import largest_input, open_pipeline
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.options import EngineOptions
from vltrain.engine.sync_engine import SyncEngine
from vltrain.engine.worker.rank import Rank, RankConfig
from vltrain.models.media_encoder import FeatureCache

SMALL = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 8}


class Server:
    def __init__(self, model, options, number=0, followers=()):
        self.options, folder, self._followers = EngineOptions(**SMALL | options), ModelFolder(model), followers
        pipeline = open_pipeline(folder, self.options)
        config = RankConfig(str(model), self.options, (), largest_input(pipeline, (), self.options), "")
        self.rank = Rank(folder, config, number)
        self.runner = self.rank.runner
        self.engine = SyncEngine(self.rank.worker, pipeline, FeatureCache(), self._start)
        self.served = self.engine.served

    def _start(self, model_input):
        for follower in self._followers[: self.options.tensor_parallel_size - 1 if model_input.media_alone else None]:
            follower.put(model_input.outline())
        return self.runner.start(model_input)

    def add(self, messages, served=None, **sampling):
        """Gives the list to which the answer's pieces will come."""
        served, pieces = served or self.served, []
        sampling = served.sampling({"temperature": 0, "ignore_eos": True, "max_tokens": 5} | sampling)
        self.engine.submit(served.requests(prompt(served.pipeline, messages), sampling, [pieces.append]))
        return pieces

    def answers(self, asked):
        """To pairs of messages and sampling settings, all under way at once."""
        pieces = [self.add(messages, **sampling) for messages, sampling in asked]
        while self.engine.busy:
            self.engine.step()
        return list(map(Answer.from_pieces, pieces))


def serve_on_simulated_gpus(model, options, use, capacities):
    """The first rank's result of `use(server)`, and each rank's runner."""
    inboxes = defaultdict(queue.SimpleQueue)
    followers = [inboxes[number] for number in range(1, len(capacities))]

    def rank(card, world):
        if world.rank:
            runner = Server(model, options, world.rank).runner
            for model_input in iter(inboxes[world.rank].get, None):
                runner.start(model_input)
            return None, runner
        try:
            return use(server := Server(model, options, 0, followers)), server.runner
        finally:
            for follower in followers:
                follower.put(None)

    results, runners = zip(*on_simulated_gpus(rank, capacities), strict=True)
    return results[0], runners
