"""What `vltrain check` says of a plan, and what it advises."""

from collections.abc import Iterator

from vltrain.errors import UserError
from vltrain.platform.device import dtype_name
from vltrain.training.batching.cost import model_flops
from vltrain.training.preflight.sizing.memory import USABLE_SHARE, fits, plan_memory
from vltrain.training.preflight.sizing.search import best_layout, overrides, spans_hosts
from vltrain.training.preflight.sizing.setting import Setting
from vltrain.training.preflight.sizing.step_time import plan_time
from vltrain.training.preflight.sizing.traffic import plan_traffic
from vltrain.training.run.state import KINDS

_CLEARLY_FASTER = 1.15


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def _size(count: float) -> str:
    return _gigabytes(count) if count >= 1e8 else f"{count / 1e6:,.2f} MB"


def _duration(seconds: float) -> str:
    unit, length = next(each for each in (("h", 3600), ("min", 60), ("s", 0)) if seconds >= 2 * each[1])
    return f"{seconds / length:,.1f} {unit}" if length else f"{seconds:.3g} s"


def report_plan(setting: Setting) -> None:
    _report_parameters(setting)
    report_layout(setting)


def _report_parameters(setting: Setting) -> None:
    whole = setting.changed(parallel={"tensor": 1, "expert": 1}).parameters
    total, trained = (
        sum(each.copies * each.elements for each in whole if each.is_trained or not only) for only in (False, True)
    )
    settings, size = setting.recipe.train, 4 * len(KINDS) * trained
    print(f"\nTrainable parameters: {trained:,} of {total:,} ({trained / total:.2%}).")
    kept = ""
    if steps := _known_steps(setting):
        count = min(-(-steps // settings.save_every), settings.keep_last or steps)
        kept = f", and {_size(count * size)} for the {count:,} that the run keeps" * (count > 1)
    print(f"Disk per checkpoint: {_size(size)}{kept}.")


def _known_steps(setting: Setting) -> int | None:
    return setting.records.steps if setting.data else setting.recipe.train.steps


def report_layout(setting: Setting) -> None:
    layout, load, plan = setting.recipe.parallel, setting.load, plan_memory(setting)
    print(
        f"\nMemory per rank, calculated for {setting.ranks} {setting.device.type.upper()} rank(s)"
        f"{f' on {setting.nodes} hosts' * (setting.nodes > 1)} in {dtype_name(setting.dtype)}: "
        f"tensor {layout.tensor}, expert {layout.expert}, ZeRO {layout.zero}{', offload' * layout.offload}."
    )
    source = "that the data can make" if setting.data else "that the recipe allows"
    largest = f"{load.tokens:,} tokens{f' and {load.patches:,} patches' * bool(load.patches)}"
    rows = {name: getattr(plan, name) for name in ("weights", "gradients", "optimizer", "activations", "buffers")}
    rows |= {"runtime": plan.runtime, **({"media": sum(plan.host)} if plan.is_cpu else {}), "total": plan.total}
    notes = {"activations": f"{largest}, the largest micro-batch {source}", "media": "the loader's and the cache's"}
    for name, size in rows.items():
        if size or name != "media":
            print(f"  {name:<12}{_gigabytes(size):>12}  {notes.get(name, '')}".rstrip())
    print(setting)
    per_host = setting.ranks // setting.nodes
    if plan.is_cpu:
        print(f"Host memory: {_gigabytes(per_host * plan.total)} for {per_host} rank(s).")
        print("Time is calculated only for GPUs. Name one, as in --gpu h100.")
        return
    names = ("the loader's pixels", "the feature cache", "the offloaded optimizer", "the process")
    parts = ", ".join(f"{_size(size)} for {name}" for name, size in zip(names, plan.host, strict=True) if size)
    print(f"Host memory: {_gigabytes(per_host * sum(plan.host))} for {per_host} rank(s). Each takes {parts}.")
    _report_time(setting)


def _report_time(setting: Setting) -> None:
    time, share, gpu, steps = plan_time(setting), setting.share, setting.assumed_gpu, _known_steps(setting)
    sizes, seen_steps = setting.steps.seen()
    flops = model_flops(setting.folder.config, setting.recipe, sizes[0].tolist(), *sizes[1:].sum(1).tolist())
    per_gpu = 1 / (seen_steps * time.total * setting.ranks)
    whole_run = f", and {_duration(steps * time.total)} for the run's {steps:,} step(s)" if steps else ""
    print(
        f"\nTime, calculated for {gpu.name}{'' if setting.gpu else ' (name yours with --gpu)'} and not measured: "
        f"{_duration(time.total)} per step{whole_run}, without evaluation and saving."
    )
    print(
        f"That is {sizes[0].sum() * per_gpu:,.0f} tokens/s per GPU, "
        f"and {flops * per_gpu / gpu.peak(setting.dtype):.0%} of its peak."
    )
    sent = plan_traffic(setting)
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


def report_fit(setting: Setting) -> None:
    """A layout that doesn't fit is an error."""
    tensor = setting.recipe.parallel.tensor
    if is_across := setting.nodes > 1 and spans_hosts(setting, tensor):
        print(
            f"parallel.tensor is {tensor}, but a host has {setting.ranks // setting.nodes} rank(s), so tensor "
            "parallelism would cross between hosts, which is slow. Keep it within one."
        )
    if not setting.capacity:
        print("Give --gpu or --gpu-memory to learn whether it fits.")
    elif setting.device.type == "cpu" and not fits(setting):  # it is likely meant for another machine
        print("That is too much for this host. Give --gpus and --gpu to plan for another.")
    elif not fits(setting):
        raise UserError(
            f"this layout needs {_gigabytes(plan_memory(setting).total)} on each rank, and so does not fit in "
            f"{USABLE_SHARE:.0%} of {_gigabytes(setting.capacity)}.{_cure(setting)}"
        )
    else:
        print(f"It fits in {_gigabytes(setting.capacity)}.")
        if warning := setting.small_batch_warning():
            print(warning)
        if setting.device.type != "cpu" and (best := best_layout(setting)):
            gain = plan_time(setting).total / plan_time(best).total
            if gain >= _CLEARLY_FASTER or is_across:
                print(f"By calculation, this is {gain:.1f} times as fast: {' '.join(overrides(setting, best))}")


def _cure(setting: Setting) -> str:
    """It ends with overrides, if any help."""
    best, lines = best_layout(setting), []
    if not best:
        lines.append(f" No layout on {setting.ranks} rank(s) does.")
    cheaper = [(name, found) for name, other in _cheaper_tunings(setting) if (found := best_layout(other))]
    if not best and not cheaper:
        return f"{lines[0]} Try {', or '.join(_other_savings(setting))}."
    if not best:
        (name, best), *cheaper = cheaper
        lines.append(f" {name} does, though it changes the result.")
    for name, other in cheaper:
        lines.append(f"\n{name}, which changes the result, fits too: {' '.join(overrides(setting, other))}")
    report_layout(best)
    return f"{''.join(lines)}\nThis one fits: {' '.join(overrides(setting, best))}"


def _cheaper_tunings(setting: Setting) -> Iterator[tuple[str, Setting]]:
    tune = setting.recipe.tune
    to_lora = {name: "lora" for name in ("vision", "language") if getattr(tune, name) == "full"}
    tunings = {"LoRA": to_lora} if to_lora else {}
    if not setting.is_quantised:
        tunings["QLoRA"] = {**to_lora, "quantize": "nf4"}
    for name, changes in tunings.items():
        other = setting.changed(tune=changes)
        try:
            _ = other.skeleton
        except UserError:  # tune.lora.targets match nothing
            continue
        yield name, other


def _other_savings(setting: Setting) -> Iterator[str]:
    recipe = setting.recipe
    yield "more GPUs or larger ones"
    if setting.folder.config.experts and recipe.tune.language == "lora" and "experts" in recipe.tune.lora.targets:
        yield "tune.lora.targets without experts"
    if setting.trains_tower:
        yield "a frozen tower"
    yield "shorter records" if setting.data else "a lower data.max_length"
    if recipe.data.validation and setting.ranks > 1:
        yield "no data.validation, for which each rank gathers the weights"
