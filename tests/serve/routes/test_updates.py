"""Adapters and weights that change while serving, and the expert recorder."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.models.adapters import tuned
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import edited_copy
from tests.support.samples import chat, noise
from tests.support.server import eventually, held, refusal, running

NAME = "qwen3_vl_moe"
ASK = chat([noise(64, 48), "What is in this picture?"])
ALL_RANKS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = [{}, pytest.param(ALL_RANKS, marks=[pytest.mark.full, pytest.mark.gpus(4)])]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    return [tuned(tiny(NAME), tmp_path_factory.mktemp("tuned"), seed) for seed in range(2)]


def fresh(folder, model=None, **options):
    with running(folder, **options) as client:
        return pytest.approx(client.logprobs(ASK, model=model), abs=1e-5)


def load(client, name, path, **more):
    return client.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)


def test_the_routes_are_off_unless_enabled(server, made):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"):
        assert "--enable-runtime-updates" in refusal(server.post(path), 403)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_replaced_under_its_name(tiny, made, tmp_path, layout):
    expected = [fresh(each.merged) for each in made]
    with running(tiny(NAME), allows_updates=True, **layout) as client:
        base = client.logprobs(ASK)
        for each, own in zip(made, expected, strict=True):
            shutil.copytree(each.adapter, tmp_path / "same", dirs_exist_ok=True)
            assert load(client, "x", tmp_path / "same", load_inplace=True).json()["success"]
            assert client.logprobs(ASK, model="x") == own != base
        assert [(model.id, model.parent) for model in client.openai.models.list()] == [("tiny", None), ("x", "tiny")]
        for name, path, message in [
            ("x", made[0].adapter, "already"),
            ("tiny", made[0].adapter, "own name"),
            ("y", tmp_path, "peft_type"),
        ]:
            assert message in refusal(load(client, name, path))
        for file, changes in [
            ("adapter_config.json", {"lora_alpha": 10**400}),
            ("vltrain.json", {"files": {"config.json": {"architectures": 5}}}),
            ("vltrain.json", {"files": {"processor_config.json": {"image_processor": 5}}}),
        ]:
            shutil.rmtree(tmp_path / "bad", ignore_errors=True)
            refusal(
                load(client, "x", edited_copy(made[0].adapter, tmp_path / "bad", file, **changes), load_inplace=True)
            )
        assert client.logprobs(ASK, model="x") == expected[1]

        request = {"model": "x", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "stream": True}
        with held(client, 3):
            chunks = client.openai.chat.completions.create(**request, extra_body={"ignore_eos": True})
            assert client.post("/v1/unload_lora_adapter", lora_name="x").json()["success"]
        assert len(list(chunks)) == 60
        refusal(client.chat(ASK, model="x"), 404)
        assert client.logprobs(ASK) == pytest.approx(base, abs=1e-5)
        eventually(lambda: list(client.service.ranks.first.runner._encoders) == [0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_weights_answer_as_a_fresh_server(tiny, made, tmp_path, layout):
    """The new folder has other defaults too, and the adapter stays when that is asked for."""
    new = edited_copy(made[0].merged, tmp_path / "new", "generation_config.json", repetition_penalty=3.0)
    modules = {"x": made[1].adapter}
    expected = {name: fresh(new, name, lora_modules=modules, allow_other_base=True) for name in (None, "x")}
    damaged = shutil.copytree(new, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes()[:-9])
    long = {"max_tokens": 150, "ignore_eos": True}
    with (
        running(tiny(NAME), allows_updates=True, lora_modules=modules, allow_other_base=True, **layout) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        old = client.logprobs(ASK, **long)
        assert client.logprobs(ASK, model="x") != expected["x"]
        for path, message in [
            (tiny("llama"), "another architecture"),
            (damaged, "damaged"),
            (tmp_path / "none", "no folder"),
        ]:
            assert message in refusal(client.post("/update_weights_from_disk", model_path=str(path)))
        with held(client, 3):
            under_way = pool.submit(client.logprobs, ASK, **long)
            eventually(lambda: client.metric("vllm:num_requests_running"))
            update = pool.submit(client.post, "/update_weights_from_disk", model_path=str(new))
            eventually(client.state.admission._turn.locked)
        assert update.result().json()["success"]
        assert under_way.result() == pytest.approx(old, abs=1e-5)
        assert {name: client.logprobs(ASK, model=name) for name in expected} == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_recorder_counts_as_transformers_routes(tiny, layout):
    oracle = Oracle(tiny("qwen2_moe"))
    with running(tiny("qwen2_moe"), max_num_batched_tokens=9, **layout) as client:

        def record(verb):
            return client.post(f"/{verb}_expert_distribution_record").json()

        client.post("/v1/completions", prompt="before")
        assert client.service.ranks.first.runner.expert_counts is None
        record("start")
        reply = client.post("/v1/completions", prompt="the words that count", temperature=0, return_token_ids=True)
        record("stop")
        client.post("/v1/completions", prompt="after")
        (choice,), dump = reply.json()["choices"], record("dump")
        tokens = torch.tensor([choice["prompt_token_ids"] + choice["token_ids"][:-1]])
        routers = oracle.model(tokens, output_router_logits=True).router_logits
        assert dump == {
            "layers": [0, 2],
            "counts": [each.topk(2).indices.flatten().bincount(minlength=5).tolist() for each in routers],
        }
        assert record("dump")["counts"] == [[0] * 5] * 2
        whole = sum(each.nbytes for each in oracle.model.parameters())
        assert client.metric("vltrain:weight_bytes") / whole == pytest.approx(0.25 if layout else 1, abs=0.05)


def test_a_dense_model_has_nothing_to_record(server):
    assert "no experts" in refusal(server.post("/start_expert_distribution_record"))
