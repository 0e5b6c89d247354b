"""PEFT's DoRA adapters are served as PEFT runs them: alone, in one batch with others, and over new base weights."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import peft
import pytest
import torch

from tests.support.models.adapters import from_peft, tuned
from tests.support.models.oracle import Oracle
from tests.support.samples import chat, noise
from tests.support.simulated.host import simulated_gpu
from tests.support.simulated.serving import Server
from vltrain import Engine
from vltrain.engine.worker.runner import Runner
from vltrain.layers import linear

MODEL, ASK = "llama-biased", chat(["Name a cat."])
ADAPTERS = {
    "dora": {"use_dora": True, "target_modules": "all-linear", "r": 3},
    "some": {"use_dora": True, "target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 2}},
    "plain": {"target_modules": "all-linear"},
}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """The adapters' folders, and PEFT with each."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ADAPTERS}
    oracles = {name: from_peft(tiny(MODEL), folders[name], **config) for name, config in ADAPTERS.items()}
    return folders, {None: Oracle(tiny(MODEL)), **oracles}


@torch.no_grad()
def assert_follows(answer, oracle):
    tokens = torch.cat([oracle.inputs(ASK, prompt=True).input_ids[0], own := torch.tensor(answer.token_ids)])
    expected = oracle.model(tokens[None]).logits[0, -len(own) - 1 : -1].log_softmax(1).gather(1, own[:, None])
    assert [each.logprob for each in answer.logprobs] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("on_a_gpu", [False, True])
def test_alone_mixed_and_over_new_weights(tiny, made, tmp_path, on_a_gpu):
    if torch.cuda.is_available() and on_a_gpu:
        pytest.skip("the other case runs on the real one")
    (folders, oracles), new = made, tuned(tiny(MODEL), tmp_path, 1).merged
    after = Oracle(new)
    after.model = peft.PeftModel.from_pretrained(after.model, folders["dora"])
    counting = patch.object(linear, "squared_norms", wraps=linear.squared_norms)
    with simulated_gpu() if on_a_gpu else nullcontext(), counting as norms:
        server = Server(tiny(MODEL), {"dtype": "float32", "allow_other_base": True})
        adapters = {None: server.served.adapter}
        adapters |= {name: server.rank.add_adapter(at, str(own)) for at, (name, own) in enumerate(folders.items(), 1)}

        def answers(*names, version=0):
            served = (replace(server.served, adapter=adapters[name], weights_version=version) for name in names)
            return server.answers([(ASK, {"logprobs": True, "served": each}) for each in served])

        found = [(name, *answers(name)) for name in ("dora", "some")] + list(
            zip(adapters, answers(*adapters), strict=True)
        )
        assert server.runner.graphs.replays and norms.call_count == 2 * (4 + 2)  # once for each layer
        server.rank.read_weights(str(new))
        server.rank.swap_weights()
        changed = [*answers("dora", version=1), answers("dora", None, version=1)[0]]
    for name, answer in found:
        assert_follows(answer, oracles[name])
    for answer in changed:
        assert_follows(answer, after)


@pytest.mark.full
@pytest.mark.gpus(4)
@pytest.mark.parametrize(("tensor", "stages"), [(4, 1), (2, 2)])
def test_on_several_ranks(tiny, made, tensor, stages):
    folders, oracles = made
    layout = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    with Engine(tiny(MODEL), dtype="float32", lora_modules=folders, **layout) as engine:
        sampling = {"max_tokens": 30, "ignore_eos": True, "temperature": 0, "logprobs": True}
        mixing = patch.object(Runner, "_adapters", autospec=True, side_effect=Runner._adapters)
        with ThreadPoolExecutor(len(oracles)) as pool, mixing as mixed_passes:
            together = list(pool.map(lambda name: engine.chat([ASK], name, **sampling), oracles))
        assert mixed_passes.called
        for name, mixed in zip(oracles, together, strict=True):
            for answer in (*mixed, *engine.chat([ASK], name, **sampling)):
                assert_follows(answer, oracles[name])


@pytest.mark.full
@pytest.mark.gpus(2)
def test_in_the_tower_and_the_connector(tiny, tmp_path):
    model, ask = tiny("qwen2_5_vl"), chat([noise(64, 40), "What is it?"])
    oracle = from_peft(model, tmp_path, use_dora=True, target_modules="all-linear")
    with Engine(model, dtype="float32", lora_modules={"x": tmp_path}, tensor_parallel_size=2) as engine:
        (answer,) = engine.chat([ask], "x", max_tokens=1, temperature=0, logprobs=True)
    expected = oracle.model(**oracle.inputs(ask, prompt=True)).logits[0, -1].log_softmax(0).max().item()
    assert answer.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)
