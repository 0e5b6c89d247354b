"""vltrain's model and pipeline, driven directly so that every position can be compared."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from vltrain.checkpoint.export import merged_tensors
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.packing import Segment, pack
from vltrain.engine.core.block_pool import blocks_for
from vltrain.engine.worker.runner import ModelInput, Runner
from vltrain.inputs.conversation import parse_conversation
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import MediaSettings
from vltrain.layers.contexts import PackedContext
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.device import claim_device


def pipeline_of(model, **settings):
    return Pipeline(ModelFolder(model), MediaSettings(**settings))


def example(pipeline, messages):
    return pipeline.encode_example(parse_conversation(messages, Path()))


def prompt(pipeline, messages):
    return pipeline.encode_prompt(parse_conversation(messages, Path()))


class Ours:
    def __init__(self, model, mesh=SINGLE, dtype=torch.float32, quantisation=None, **settings):
        self.device = claim_device()
        self.pipeline = pipeline_of(model, **settings)
        self.weights = Weights(self.pipeline.folder, mesh, quantisation)
        self.model = self.weights.load(dtype, self.device)
        self.cache = FeatureCache()

    def exported(self):
        tensors = merged_tensors(self.model, self.weights, self.model.get_parameter)
        return {name: tensor.make().cpu() for name, tensor in tensors.items()}

    def segment(self, encoded, start=0, stop=None):
        tokens, positions = encoded.tokens[start:stop], encoded.positions[:, start:stop]
        return Segment(tokens, positions, np.arange(len(tokens)), start, encoded.spans, self.pipeline.media(encoded))

    @torch.no_grad()
    def packed(self, conversations):
        """Each conversation's logits, from one packed forward pass."""
        batch = pack([self.segment(example(self.pipeline, messages)) for messages in conversations]).to(self.device)
        decoder = self.model.decoder
        hidden = decoder(batch, MediaEncoder(self.model, self.cache)(batch.media), PackedContext(batch.lengths)).hidden
        return decoder.head(hidden).cpu().split(list(batch.lengths))

    def paged(self, conversations, chunk=23, decoded=6):
        """The same through the KV pool, all at once: prefill in chunks, then the last tokens one by one."""
        sequences = [example(self.pipeline, messages) for messages in conversations]
        ends = np.cumsum([blocks_for(len(s)) for s in sequences])
        runner = Runner(self.model, self.cache)
        runner.make_pool(ends[-1])
        runner.kv_cache.storage.fill_(torch.nan)
        blocks = np.split(np.random.default_rng(0).permutation(ends[-1]), ends[:-1])
        cuts = [[*range(0, len(s) - decoded, chunk), *range(len(s) - decoded, len(s) + 1)] for s in sequences]
        logits = [[] for _ in sequences]
        for step in range(max(map(len, cuts)) - 1):
            active = [index for index, own in enumerate(cuts) if step + 1 < len(own)]
            segments = [self.segment(sequences[i], *cuts[i][step : step + 2]) for i in active]
            rows = runner.run(ModelInput(segments, [blocks[i] for i in active])).cpu()
            for index, own in zip(active, rows.split([len(segment.tokens) for segment in segments]), strict=True):
                logits[index].append(own)
        return [torch.cat(own) for own in logits]


def sharded_logits(model, conversations, settings):
    """For `run_ranks`: packed and paged logits with the model divided over all ranks, and this rank's bytes."""
    ours = Ours(model, Mesh.over_world(dist.get_world_size()), **settings)
    held = sum(parameter.nbytes for parameter in ours.model.parameters())
    return ours.packed(conversations), ours.paged(conversations), held


def assert_all_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
