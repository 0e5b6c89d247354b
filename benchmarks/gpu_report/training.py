"""The part `training`: how fast the defaults are, and whether every layout gives the same update."""

from functools import partial

from benchmarks.gpu_report import layouts, peers
from benchmarks.gpu_report.harness.cases import Case, Context, Stage
from benchmarks.gpu_report.harness.machine import MACHINE, first_stages
from benchmarks.gpu_report.training_runs import Sections, timed
from benchmarks.support.random_models import DENSE, MOE
from vltrain.platform.device import DTYPES

_TUNINGS: dict[str, tuple[str, Sections]] = {
    "dense in full": (DENSE, {"tune": {"vision": "full", "connector": "full", "language": "full"}}),
    "MoE LoRA": (MOE, {}),
}
_TRITON: Sections = {"train": {"kernels": "grouped_matmul=triton"}}  # what cards before Hopper run
_UNFUSED: Sections = {"train": {"kernels": "gathered_matmul=reference"}}  # on Hopper, all is then torch's grouped_mm
_LAYOUTS: list[tuple[str, str, Sections]] = [
    ("dense in full", "ZeRO-1", {"parallel": {"zero": 1}}),
    ("dense in full", "ZeRO-2 with offload", {"parallel": {"offload": True}}),
    ("dense in full", "ZeRO-3 with offload", {"parallel": {"zero": 3, "offload": True}}),
    ("dense in full", "float16", {"train": {"dtype": "float16"}}),
    ("MoE LoRA", "ZeRO-2", {}),
    ("MoE LoRA", "ZeRO-3, recomputed", {"parallel": {"zero": 3}, "train": {"activation_checkpointing": True}}),
    ("MoE LoRA", "tensor 2", {"parallel": {"tensor": 2}}),
    ("MoE LoRA", "expert 2", {"parallel": {"expert": 2}}),
    ("MoE LoRA", "float16", {"train": {"dtype": "float16"}}),
    ("MoE LoRA", "Triton's grouped matmul", _TRITON),
    ("MoE LoRA", "Triton's grouped matmul, ZeRO-3, expert 2", {**_TRITON, "parallel": {"zero": 3, "expert": 2}}),
]
_ATTENTION: Sections = {"tune": {"lora": {"targets": ["attention"]}}}
_BEGUN, _ROOM = "dense in full, the first step on two ranks", "with room, on one rank"


def stages(context: Context) -> list[Stage]:
    """The most wanted first, in case the time runs out."""
    defaults, others = ([[case] for case in cases] for cases in _timed(context))
    return [*first_stages(context, DTYPES), *defaults, *_small(context), *others]


def _small(context: Context) -> list[Stage]:
    exact = {tuning: f"{tuning}, in float32 on one rank" for tuning in _TUNINGS}
    full, everywhere = _TUNINGS["dense in full"], max(2, context.cards)
    baselines = [
        *(Case(exact[name], partial(layouts.alone, *each, layouts.EXACT), 120) for name, each in _TUNINGS.items()),
        Case(_BEGUN, partial(layouts.alone, *full, {"train": {"steps": 1}}), 120, 2),
        Case(_ROOM, layouts.with_room, 120),
    ]
    of_full, of_lora = exact.values()
    resume = partial(layouts.resumed, *full, {"parallel": {"zero": 3}}, of_full, _BEGUN)
    others = [
        Case("vltrain train", partial(layouts.launched, *_TUNINGS["MoE LoRA"], of_lora), 120, needs=(of_lora,)),
        Case("dense in full, resumed in ZeRO-3", resume, 120, everywhere, (of_full, _BEGUN)),
        Case("out of memory on one rank", partial(layouts.out_of_memory, _ROOM), 120, 1, (_ROOM,)),
        Case("out of memory on one rank of two", partial(layouts.out_of_memory, _ROOM), 120, 2, (_ROOM,)),
    ]
    for tuning, name, sections in _LAYOUTS:
        run = partial(layouts.compared, *_TUNINGS[tuning], sections, exact[tuning])
        unsuited = context.needs_card() if "Triton" in name else None
        others.append(Case(f"{tuning} on two ranks, {name}", run, 120, 2, (exact[tuning],), unsuited))
    return [baselines, others]


def _timed(context: Context) -> tuple[list[Case], list[Case]]:
    """The defaults with their rivals, and the rest. A CPU rehearses those for one card and those for several."""

    def ours(title: str, name: str, sections: Sections, ranks: int = 1, is_profiled: bool = False) -> Case:
        return Case(f"{name} {title}", partial(timed, name, ranks, sections, is_profiled), 120, ranks, (MACHINE,))

    def peer(name: str, case: Case) -> Case:
        return Case(f"{case.name}, transformers", partial(peers.training, name, case.name), 80, needs=(MACHINE,))

    def recomputed(tokens: int) -> Sections:
        return {"train": {"activation_checkpointing": True, "micro_batch_tokens": tokens}}

    dense, moe = ours("LoRA", DENSE, {}, 1, True), ours("attention LoRA", MOE, _ATTENTION, 1, True)
    unfused = ours("attention LoRA, without the gathered matmul", MOE, _ATTENTION | _UNFUSED)
    ranks = context.cards or 2
    even = 1 << ranks.bit_length() - 1  # heads and experts divide by a power of two
    on_one = [
        ours("LoRA, all recomputed, 4,096 tokens", DENSE, recomputed(4096)),
        ours("attention LoRA, all recomputed, 4,096 tokens", MOE, _ATTENTION | recomputed(4096)),
        ours("attention LoRA, all recomputed, 16,384 tokens", MOE, _ATTENTION | recomputed(16384)),
        ours("attention LoRA, Triton's grouped matmul", MOE, _ATTENTION | _TRITON)._replace(
            unsuited=context.needs_card()
        ),
    ]
    on_all = [
        ours("LoRA on all cards", DENSE, {}, ranks),
        ours("attention LoRA on all cards", MOE, _ATTENTION, ranks),
        ours("attention LoRA on expert ranks", MOE, {**_ATTENTION, "parallel": {"expert": even}}, even),
        ours("attention LoRA on tensor ranks", MOE, {**_ATTENTION, "parallel": {"tensor": min(4, even)}}, even),
    ]
    if context.cards == 1:
        on_all = [case._replace(unsuited="ranks that share a card can't be timed") for case in on_all]
    elif context.cards:
        on_one = [case._replace(unsuited="its time goes to the cases on all cards") for case in on_one]
    first = [dense, moe, unfused, peer(DENSE, dense), peer(MOE, moe)]
    return first, [ours("LoRA on experts too", MOE, {}), *on_one, *on_all]
