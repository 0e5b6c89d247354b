"""Each family on CUDA tensors without values, which show a mix-up of devices and any wait for the device."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch

from tests.support.models.ours import example, pipeline_of
from tests.support.models.tiny import MODELS, conversations_for
from tests.support.samples import chat, noise
from tests.support.simulated.fake_device import CUDA, DTYPE, fake_device, fill, pinned
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.items import Item
from vltrain.data.packing import Segment
from vltrain.engine.core.messages import BiasRules, Cutoffs, SamplingParams
from vltrain.engine.core.sampler import sample
from vltrain.engine.core.token_biases import TokenBiases
from vltrain.engine.worker.graphs import Carried
from vltrain.engine.worker.runner import ModelInput, Runner
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.ops.quantised import InputQuantisation, Kind
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.objective import Objective, Totals
from vltrain.training.tasks.sft import Supervised

FAMILIES = [*MODELS, "minicpmv"]


def inputs_of(request, name):
    if name == "minicpmv":
        folder, chats = request.getfixturevalue("reference") / "minicpmv26/checkpoint", [chat([noise(640, 330)], "Yes")]
    else:
        folder, chats = request.getfixturevalue("tiny")(name), conversations_for(name)
    pipeline, segments = pipeline_of(folder), []
    for encoded in (example(pipeline, messages) for messages in chats):
        for item in (media := pipeline.media(encoded)):
            item.load()
        segments.append(Segment(encoded.tokens, encoded.positions, np.arange(3), 0, encoded.spans, media))
    return Model(pipeline.folder.config), segments


def micro_batch(segments):
    return MicroBatch.of([Example(0, Item([], [own.tokens], [own.rows], False), [own], own.rows) for own in segments])


@pytest.mark.full_except("llama-biased", "qwen2_moe", "idefics3", "qwen2_5_vl", "qwen3_vl_moe")
@pytest.mark.parametrize("name", FAMILIES)
def test_training_and_serving_never_wait(request, name):
    model, segments = inputs_of(request, name)
    blocks = [list(range(len(own.tokens) // 16 + 2)) for own in segments]
    later = [Segment(own.tokens[:1], own.positions[:, :1], np.arange(1), len(own.tokens)) for own in segments]
    with fake_device() as mode, torch.no_grad():
        encoder = MediaEncoder(fill(model, CUDA), FeatureCache())
        loss, _ = Objective(encoder).sums(micro_batch(segments), Supervised(), Totals())
        runner = Runner(model, FeatureCache(0))
        runner.make_pool(max(map(len, blocks)))
        chunk = Segment(np.zeros(5, np.int64), np.zeros((3, 5), np.int64), np.arange(1), 9)
        carried = Carried([0], torch.zeros(1, dtype=torch.int64, device=CUDA))
        runner.run(ModelInput([later[0], chunk, *segments], [blocks[0], blocks[0], *blocks], carried=carried))

        @contextmanager
        def recording(*arguments, **settings):
            mode.is_recording = True  # a graph would keep whatever the host held at the time
            yield
            mode.is_recording = False

        with patch.multiple(torch.cuda, CUDAGraph=(graph := MagicMock()), graph=recording):
            runner.replay_decoding(4096)
            logits = [runner.run(ModelInput(later, blocks, carried=carried)) for _ in range(3)]
    assert graph.call_count == 1 and runner.graphs.replays == 2
    assert loss.device == logits[-1].device == CUDA and logits[-1].shape == (
        len(later),
        model.config.decoder.vocabulary,
    )
    assert {"_decode_attention", "_write_kv", "_rotate", "_add_norm", "_activate", "_logsumexp"} <= mode.launched
    assert ("_grouped_matmul" in mode.launched) == bool(model.config.experts)


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_quantised_layers_never_wait(request, scheme):
    model, segments = inputs_of(request, "qwen2_moe")
    weights = Weights(ModelFolder(request.getfixturevalue("tiny")("qwen2_moe")), quantisation=scheme)
    held = {name: weights.held(name, DTYPE, torch.device("cpu")) for name in weights.quantised}
    with fake_device() as mode, torch.no_grad():
        fill(model, CUDA)
        for name, weight in held.items():
            weight.inputs = InputQuantisation(Kind.FP8)
            model.set_parameter(name, weight.changed(lambda t: torch.empty(t.shape, dtype=t.dtype, device=CUDA)))
        Objective(MediaEncoder(model, FeatureCache())).sums(micro_batch(segments), Supervised(), Totals())
    assert {"_dequantise", "_quantised_matmul"} <= mode.launched


@pytest.mark.full_except("qwen3_vl_moe")
@pytest.mark.parametrize("name", ["qwen2_moe", "qwen3_vl_moe", "qwen2_5_vl"])
def test_the_backward_pass_reads_no_value(request, name):
    """On fake tensors of the meta device: autograd needs a driver for those of CUDA."""
    model, segments = inputs_of(request, name)
    with fake_device(meta := torch.device("meta")) as mode, patch(f"{torch.__name__}.Tensor.to", _without_waiting):
        objective = Objective(MediaEncoder(fill(model, meta, True), FeatureCache(), 0, 99))
        sum(objective.sums(micro_batch(segments), Supervised(), Totals())).backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())
    assert {"_norm_backward", "_activate_backward", "_softmax_gradient"} <= mode.launched


def _without_waiting(tensor, *arguments, to=torch.Tensor.to, **settings):
    """`send` pins only for CUDA."""
    return to(pinned(tensor.contiguous()), *arguments, **{**settings, "non_blocking": True})


def test_sampling_never_waits():
    options = {
        "top_k": 5,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 1,
        "min_tokens": 9,
    }
    constraint, prompt = SimpleNamespace(banned=torch.zeros(50, dtype=torch.bool)), SimpleNamespace(tokens=np.arange(3))
    state = {"output": [1], "prompt": prompt, "stop_ids": {2}, "generator": None, "constraint": constraint}
    options |= {"cutoffs": Cutoffs(0.9, 0.9, 0.01, 0.01), "min_new_tokens": 3, "encoder_repetition_penalty": 1.2}
    options |= {"exponential_decay_length_penalty": (0, 1.1)}
    state |= {"biases": TokenBiases(BiasRules(50, (2,), suppress_tokens=(4,)), CUDA), "forced_tokens": [2]}
    requests = [
        SimpleNamespace(sampling=SamplingParams(temperature=t, logit_bias={3: 1}, **options), **state) for t in (0, 1)
    ]
    with fake_device():
        assert sample(torch.empty(2, 50, device=CUDA), requests)[0].device == CUDA
