"""The part `right`: whether the kernels, the graphs and the memory plan are right on this card."""

from functools import partial
from typing import Any

from benchmarks.gpu_report import answers, kernels, training_runs
from benchmarks.gpu_report.harness.cases import Case, Context, Stage
from benchmarks.gpu_report.harness.machine import first_stages
from benchmarks.support.random_models import DENSE, MOE
from vltrain.platform.device import DTYPES

_ENGINES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": (DENSE, {}),
    "MoE": (MOE, {}),
    "MoE in float32": (MOE, {"dtype": "float32"}),
    "MoE in float16": (MOE, {"dtype": "float16"}),
    "dense in nf4": (DENSE, {"quantization": "nf4"}),
    "MoE in int4": (MOE, {"quantization": "int4"}),
    "MoE on two tensor ranks": (MOE, {"tensor_parallel_size": 2}),
    "MoE on two expert ranks": (MOE, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "dense on two stages": (DENSE, {"pipeline_parallel_size": 2}),
}
# The model, whether it is recomputed, and the recipe's sections. Each stage fits one card of 80 GB.
_PLANS: list[dict[str, tuple[str, bool, training_runs.Sections]]] = [
    {
        "LoRA": (DENSE, False, {}),
        "LoRA on the tower too, ZeRO-3": (DENSE, True, {"tune": {"vision": "lora"}, "parallel": {"zero": 3}}),
        "MoE LoRA, ZeRO-1": (MOE, False, {"parallel": {"zero": 1}}),
    },
    {
        "full tuning": (DENSE, True, {"tune": {"language": "full"}}),
        "offload": (DENSE, False, {"tune": {"language": "full"}, "parallel": {"zero": 3, "offload": True}}),
    },
]


def stages(context: Context) -> list[Stage]:
    shares = 8 if context.cards else 1  # most of their time is Triton's compiling
    small = [
        Case("decoding under compute-sanitizer", answers.sanitised, 240),
        *(
            Case(f"tests/ops, {share + 1} of {shares}", partial(kernels.tests, share, shares), 240)
            for share in range(shares)
        ),
        *(Case(f"answers, {name}", partial(answers.compared, *engine), 180) for name, engine in _ENGINES.items()),
        *(Case(f"doctor in {dtype}", partial(kernels.doctor_in, dtype), 180) for dtype in ("bfloat16", "float16")),
        Case("grouped matmul with no rows", kernels.no_rows, 90),
        Case("tensors of over 2^31 elements", kernels.huge_tensors, 180),
    ]
    plans = [
        [
            Case(f"memory plan, {name}", partial(training_runs.plan_beside_peak, *run), 100)
            for name, run in stage.items()
        ]
        for stage in _PLANS
    ]
    return [*first_stages(context, DTYPES), small, *plans]
