"""What `vltrain check` says of a plan, and what it advises."""

from collections.abc import Iterator

from vltrain.checkpoint.runs.state import KINDS
from vltrain.errors import UserError
from vltrain.platform.device import dtype_name
from vltrain.training.batching.cost import model_flops
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import USABLE_SHARE, fits, plan_memory
from vltrain.training.preflight.sizing.search import best_layout, overrides, spans_hosts
from vltrain.training.preflight.sizing.step_time import plan_time
from vltrain.training.preflight.sizing.traffic import plan_traffic

_CLEARLY_FASTER = 1.15


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def _size(count: float) -> str:
    return _gigabytes(count) if count >= 1e8 else f"{count / 1e6:,.2f} MB"


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


def report_plan(execution: ExecutionPlan) -> None:
    _report_parameters(execution)
    report_layout(execution)


def _report_parameters(execution: ExecutionPlan) -> None:
    whole = execution.changed(parallel={"tensor": 1, "expert": 1}).parameters
    total = sum(each.copies * each.elements for each in whole)
    trained = sum(each.copies * each.elements for each in whole if each.is_trained)
    settings, size = execution.recipe.train, 4 * len(KINDS) * trained
    print(f"\nTrainable parameters: {trained:,} of {total:,} ({trained / total:.2%}).")
    kept = ""
    if steps := _known_steps(execution):
        count = min(-(-steps // settings.save_every), settings.keep_last or steps)
        kept = f", and {_size(count * size)} for the {count:,} that the run keeps" * (count > 1)
    print(f"Disk per checkpoint: {_size(size)}{kept}.")


def _known_steps(execution: ExecutionPlan) -> int | None:
    return execution.records.steps if execution.data else execution.recipe.train.steps


def report_layout(execution: ExecutionPlan) -> None:
    layout, load, plan = execution.recipe.parallel, execution.load, plan_memory(execution)
    print(
        f"\nMemory per rank, calculated for {execution.ranks} {execution.device.type.upper()} rank(s)"
        f"{f' on {execution.nodes} hosts' * (execution.nodes > 1)} in {dtype_name(execution.dtype)}: "
        f"tensor {layout.tensor}, expert {layout.expert}, ZeRO {layout.zero}{', offload' * layout.offload}."
    )
    source = "that the data can make" if execution.data else "that the recipe allows"
    largest = f"{load.tokens:,} tokens{f' and {load.patches:,} patches' * bool(load.patches)}"
    always = ("weights", "gradients", "optimizer", "activations", "buffers", "runtime")
    rows = {name: getattr(plan, name) for name in always}
    if plan.is_cpu:
        on_host = {"media": plan.host.pixels + plan.host.features, "judge": plan.host.judge}
        rows |= {name: size for name, size in on_host.items() if size}
    rows["total"] = plan.total
    notes = {"activations": f"{largest}, the largest micro-batch {source}", "media": "the loader's and the cache's"}
    for name, size in rows.items():
        print(f"  {name:<12}{_gigabytes(size):>12}  {notes.get(name, '')}".rstrip())
    print(execution)
    per_host = execution.ranks_per_host
    if plan.is_cpu:
        print(f"Host memory: {_gigabytes(per_host * plan.total)} for {per_host} rank(s).")
        print("Time is calculated only for GPUs. Name one, as in --gpu h100.")
        return
    names = ("the loader's pixels", "the feature cache", "the judge", "the offloaded optimizer", "the process")
    parts = ", ".join(f"{_size(size)} for {name}" for name, size in zip(names, plan.host, strict=True) if size)
    print(f"Host memory: {_gigabytes(per_host * sum(plan.host))} for {per_host} rank(s). Each takes {parts}.")
    _report_time(execution)


def _report_time(execution: ExecutionPlan) -> None:
    time, share, gpu, steps = plan_time(execution), execution.share, execution.assumed_gpu, _known_steps(execution)
    sizes, seen_steps = execution.steps.seen()
    flops = model_flops(execution.folder.config, execution.recipe, sizes[0].tolist(), *sizes[1:].sum(1).tolist())
    per_gpu = 1 / (seen_steps * time.total * execution.ranks)
    whole_run = f", and {_duration(steps * time.total)} for the run's {steps:,} step(s)" if steps else ""
    print(
        f"\nTime, calculated for {gpu.name}{'' if execution.gpu else ' (name yours with --gpu)'} and not measured: "
        f"{_duration(time.total)} per step{whole_run}, without evaluation and saving."
    )
    print(
        f"That is {sizes[0].sum() * per_gpu:,.0f} tokens/s per GPU, "
        f"and {flops * per_gpu / gpu.peak(execution.dtype):.0%} of its peak."
    )
    sent = plan_traffic(execution)
    rows = {
        "compute": (time.compute, f"{share.tokens:,.0f} tokens in {share.micro_batches:.3g} micro-batch(es)"),
        "collectives": (time.collectives, f"a rank sends {_size(sent.tensor + sent.expert)} of activations"),
        "ZeRO": (time.zero, f"a rank sends {_size(sent.zero)} of weights and gradients" * bool(sent.zero)),
        "update": (time.update, ""),
        "Python": (time.host, "on the host, beside all but the update"),
    }
    for name, (seconds, note) in rows.items():
        if seconds:
            print(f"  {name:<12}{seconds * 1e3:>9,.0f} ms  {note}".rstrip())


def report_fit(execution: ExecutionPlan) -> None:
    """A layout that doesn't fit is an error."""
    tensor = execution.recipe.parallel.tensor
    if is_across := execution.nodes > 1 and spans_hosts(execution, tensor):
        print(
            f"parallel.tensor is {tensor}, but a host has {execution.ranks_per_host} rank(s), so tensor "
            "parallelism would cross between hosts, which is slow. Keep it within one."
        )
    if not execution.capacity:
        print("Give --gpu or --gpu-memory to learn whether it fits.")
    elif execution.is_cpu and not fits(execution):  # it is likely meant for another machine
        print("That is too much for this host. Give --gpus and --gpu to plan for another.")
    elif not fits(execution):
        raise UserError(
            f"this layout needs {_gigabytes(plan_memory(execution).total)} on each rank, and so does not fit in "
            f"{USABLE_SHARE:.0%} of {_gigabytes(execution.capacity)}.{_cure(execution)}"
        )
    else:
        print(f"It fits in {_gigabytes(execution.capacity)}.")
        if warning := execution.small_batch_warning():
            print(warning)
        if not execution.is_cpu and (best := best_layout(execution)):
            gain = plan_time(execution).total / plan_time(best).total
            if gain >= _CLEARLY_FASTER or is_across:
                print(f"By calculation, this is {gain:.1f} times as fast: {' '.join(overrides(execution, best))}")


def _cure(execution: ExecutionPlan) -> str:
    """It ends with overrides, if any help."""
    best, lines = best_layout(execution), []
    cheaper = [(name, found) for name, other in _cheaper_tunings(execution) if (found := best_layout(other))]
    if not best:
        none_fits = f" No layout on {execution.ranks} rank(s) does."
        if not cheaper:
            return f"{none_fits} Try {', or '.join(_other_savings(execution))}."
        name, best = cheaper.pop(0)
        lines.append(f"{none_fits} {name} does, though it changes the result.")
    for name, other in cheaper:
        lines.append(f"\n{name}, which changes the result, fits too: {' '.join(overrides(execution, other))}")
    report_layout(best)
    return f"{''.join(lines)}\nThis one fits: {' '.join(overrides(execution, best))}"


def _cheaper_tunings(execution: ExecutionPlan) -> Iterator[tuple[str, ExecutionPlan]]:
    tune = execution.recipe.tune
    to_lora = {name: "lora" for name in ("vision", "language") if getattr(tune, name) == "full"}
    tunings = {"LoRA": to_lora} if to_lora else {}
    if not execution.is_quantised:
        tunings["QLoRA"] = {**to_lora, "quantize": "nf4"}
    for name, changes in () if execution.recipe.adapter else tunings.items():  # an adapter decides its tuning
        other = execution.changed(tune=changes)
        try:
            _ = other.skeleton
        except UserError:  # tune.lora.targets match nothing
            continue
        yield name, other


def _other_savings(execution: ExecutionPlan) -> Iterator[str]:
    recipe = execution.recipe
    yield "more GPUs or larger ones"
    if any(linear.experts and linear.lora for _, linear in execution.skeleton.linears()):
        yield "tune.lora.targets without experts"
    if execution.trains_tower:
        yield "a frozen tower"
    yield "shorter records" if execution.data else "a lower data.max_length"
    if recipe.data.validates and execution.ranks > 1:
        yield "no data.validation, for which each rank gathers the weights"
