"""A model whose layers differ in their heads: nothing may take them all to be like the first."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from tests.support.models import tiny
from tests.support.models.ours import Ours, assert_all_close, example, prompt, sharded_logits
from tests.support.ranks import run_ranks
from vltrain import Engine, Recipe, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker import pool_size
from vltrain.engine.worker.runner import Runner
from vltrain.models.families import FAMILIES
from vltrain.models.families.llama import LLAMA
from vltrain.models.model import Model
from vltrain.parallel.mesh import Group, Mesh
from vltrain.training.batching.cost import model_flops
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.records import Size
from vltrain.training.preflight.sizing.step_time import plan_time

LAYERS = [
    {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32},
    {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 4},
]
CACHED = [2 * 2 * 8, 2 * 1 * 32, 2 * 6 * 4]  # elements of a token's keys and values
CONVERSATIONS = tiny.conversations_for("llama")


def read_mixed(raw):
    alike = [LLAMA.read({**raw, **layer}) for layer in LAYERS]
    blocks = tuple(config.decoder.blocks[0] for config in alike)
    return replace(alike[0], decoder=replace(alike[0].decoder, blocks=blocks))


def as_mixed():
    return patch.dict(FAMILIES, llama=replace(LLAMA, read=read_mixed))


def mixed_llama():
    """transformers' Llama, with an attention module and a rotary embedding of its own in each layer."""
    model, tokenizer = tiny.text_model("Llama", **tiny.rope(), num_hidden_layers=len(LAYERS))
    for index, layer in enumerate(model.model.layers):
        config = hf.LlamaConfig(**{**tiny.TEXT, **tiny.rope(), **LAYERS[index]}, attn_implementation="sdpa")
        layer.self_attn, rotary = LlamaAttention(config, index), LlamaRotaryEmbedding(config)

        def rotate(_, args, kwargs, rotary=rotary):
            x = kwargs["hidden_states"]
            return args, {**kwargs, "position_embeddings": rotary(x, torch.arange(x.shape[1])[None])}

        layer.self_attn.register_forward_pre_hook(rotate, with_kwargs=True)
    return model, tokenizer


class Mixed:
    def __init__(self, folder):
        self.reference, tokenizer = mixed_llama()
        with patch.dict(tiny.MODELS, mixed=lambda: (self.reference, tokenizer)):
            self.folder = tiny.build("mixed", folder)
        self.ours = Ours(self.folder)
        self.expected = [self.logits(example(self.ours.pipeline, each).tokens.tolist()) for each in CONVERSATIONS]

    @torch.no_grad()
    def logits(self, tokens):
        return self.reference(torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with as_mixed():
        yield Mixed(tmp_path_factory.mktemp("mixed"))


def test_packed_and_paged_logits(mixed):
    packed = mixed.ours.packed(CONVERSATIONS)
    assert_all_close(packed, mixed.expected, 1e-4)
    assert_all_close(mixed.ours.paged(CONVERSATIONS), packed, 1e-4)


def mixed_logits(folder):
    with as_mixed():
        return sharded_logits(folder, CONVERSATIONS, {})


@pytest.mark.full
def test_logits_on_two_tensor_parallel_ranks(mixed):
    for packed, paged, _ in run_ranks(2, mixed_logits, mixed.folder):
        assert_all_close([*packed, *paged], mixed.expected * 2, 1e-4)


def test_replayed_decoding_gives_the_greedy_answer(mixed):
    messages = CONVERSATIONS[0][:-1]
    kernels = "auto" if torch.cuda.is_available() else "cpp"
    with Engine(mixed.folder, dtype="float32", kv_cache_tokens=256, kernels=kernels) as engine:
        (answer,) = engine.chat([messages], temperature=0, max_tokens=8, ignore_eos=True)
        assert engine._service.ranks.first.runner.graphs.replays > 0
    tokens = prompt(mixed.ours.pipeline, messages).tokens.tolist() + answer.token_ids
    assert mixed.logits(tokens[:-1])[-8:].argmax(1).tolist() == answer.token_ids


@pytest.mark.parametrize(
    ("mesh", "elements"),
    [
        (Mesh(), sum(CACHED)),
        (Mesh(Group(1, 2)), CACHED[0] // 2 + CACHED[1] + CACHED[2] // 2),  # the single KV head is copied
        (Mesh(pipeline=Group(1, 2)), CACHED[1] + CACHED[2]),
    ],
    ids=["whole", "tensor parallel", "second stage"],
)
def test_a_rank_caches_what_its_layers_declare(mixed, mesh, elements):
    runner = Runner(Model(mixed.ours.model.config, mesh))
    runner.make_pool(3)
    assert runner.kv_cache.nbytes == 3 * BLOCK_TOKENS * elements * 4


def test_the_pool_leaves_room_to_copy_out_its_largest_layer(mixed):
    free = 10 * BLOCK_TOKENS * (sum(CACHED) + max(CACHED)) * 4
    runner = Runner(mixed.ours.model)
    with patch.object(pool_size, "memory", lambda device: (free, free)):
        assert pool_size.pool_blocks(runner, EngineOptions(kv_cache_tokens=10 * BLOCK_TOKENS), 0) == 10
        with pytest.raises(UserError, match=f"memory holds {10 * BLOCK_TOKENS}"):
            pool_size.pool_blocks(runner, EngineOptions(kv_cache_tokens=11 * BLOCK_TOKENS), 0)


def test_a_tensor_parallel_size_must_suit_every_layer(mixed):
    with pytest.raises(UserError, match=r"4 can't divide 6 attention heads with 6 KV heads. Use one of: 1, 2\."):
        mixed.ours.model.config.check_tensor_parallel(4)


def test_the_plan_adds_up_the_layers(mixed):
    """Against the mean of three models, in each of which all layers are like one of these."""
    recipe = Recipe(model=mixed.folder, output="unused", data={"train": "unread"})

    def figures(family):
        with patch.dict(FAMILIES, llama=family):
            folder = ModelFolder(mixed.folder)
        plan = ExecutionPlan(recipe, folder, 1, torch.device("cuda"), torch.bfloat16, Size(512, 256, 0))
        kept = sum(layer.kept for layer in plan.decoder_layers)
        return [kept, plan_time(plan).compute, model_flops(folder.config, recipe, [512], 256, 0)]

    alike = [figures(replace(LLAMA, read=lambda raw, layer=layer: LLAMA.read({**raw, **layer}))) for layer in LAYERS]
    for ours, theirs in zip(figures(FAMILIES["llama"]), zip(*alike, strict=True), strict=True):
        assert ours == pytest.approx(sum(theirs) / 3, rel=1e-9)
        assert ours != pytest.approx(theirs[0], rel=1e-3)
