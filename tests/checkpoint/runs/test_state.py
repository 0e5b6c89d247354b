"""What one layout writes, any other reads."""

import tempfile
from itertools import pairwise, product
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.runs import recipe_for
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import part_name
from vltrain.checkpoint.runs.state import Fragment, SavedState, write_state
from vltrain.parallel.mesh import SINGLE, Group, Mesh
from vltrain.training.tuning.parameters import trainable_skeleton

LAYOUTS = st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=10)
@given(saved=LAYOUTS, loaded=LAYOUTS, mode=st.sampled_from(["full", "lora"]))
def test_any_layout_reads_any_other_s_state(tiny, saved, loaded, mode):
    torch.manual_seed(0)
    folder, recipe = ModelFolder(tiny("qwen3_moe")), recipe_for("m", "d", "o", tune={"language": mode})
    single = trainable_skeleton(folder, recipe, SINGLE)
    names = [name for name, each in single.named_parameters() if each.requires_grad and "layers.1" not in name]
    wholes = {part_name(name, each.part): torch.randn(each.shape) for name in names for each in single.placements(name)}

    def ranks(tensor, expert, replicas):
        for tensor_rank, expert_rank in product(range(tensor), range(expert)):
            mesh = Mesh(Group(tensor_rank, tensor), expert=Group(expert_rank, expert))
            model, fragments = trainable_skeleton(folder, recipe, mesh), []
            for name, parameter in model.named_parameters():
                if (
                    parameter.requires_grad
                    and "layers.1" not in name
                    and (model.shard_of(name).is_spread or not expert_rank)
                ):
                    local = torch.zeros(parameter.shape)
                    for part, _, in_whole, in_local in model.placements(name):
                        local[in_local.slices] = wholes[part_name(name, part)][in_whole.slices]
                    cuts = [0, *sorted(torch.randint(local.numel(), [replicas - 1]).tolist()), local.numel()]
                    fragments += [
                        Fragment(name, a, [local.view(-1)[a:b] * k for k in (1, 2, 3)]) for a, b in pairwise(cuts)
                    ]
            yield model, fragments

    with tempfile.TemporaryDirectory() as scratch:
        for number, (model, fragments) in enumerate(ranks(*saved)):
            write_state(Path(scratch, str(number)), model, fragments)
        files = list(Path(scratch).iterdir())
        written = sum(tensor.numel() for path in files for tensor in load_file(path).values())
        assert written == 3 * sum(whole.numel() for whole in wholes.values()), "each element is written once"
        state = SavedState(files)
        for model, fragments in ranks(*loaded):
            for fragment in fragments:
                state.fill(model, blank := fragment._replace(values=[torch.zeros_like(v) for v in fragment.values]))
                assert all(map(torch.equal, blank.values, fragment.values))
