"""The projections that can get LoRA, under the names that checkpoints publish for them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from vltrain.checkpoint.names import EMBEDDING, SCORE_HEAD, TIED_HEAD, part_path, published_name, stored_tensors
from vltrain.models.family import Family
from vltrain.models.model import Model

KINDS, ALL_LINEAR = ("attention", "mlp", "experts"), "all-linear"


class Projection(NamedTuple):
    """Parts of a linear layer that a checkpoint stores as one tensor, and that therefore share LoRA's A."""

    component: str
    path: str
    parts: tuple[str, ...]
    names: tuple[str, ...]  # in each layout that stores it so, without an expert's number
    kind: str | None  # without one, it gets LoRA only by name

    def is_named(self, target: str) -> bool:
        """As in PEFT, a target is a whole name or its ending."""
        return any(f".{name}".endswith(f".{target}") for name in self.names)

    def value_in(self, patterns: Mapping[str, float], default: float) -> float:
        return next((value for target, value in patterns.items() if self.is_named(target)), default)

    @property
    def is_parameter(self) -> bool:
        """transformers has no linear module for experts and routers, so PEFT gives them neither dropout nor DoRA."""
        return self.path.endswith((".expert_up", ".expert_down", ".router"))


def projections(model: Model, family: Family) -> list[Projection]:
    """An expert's gate and up projections are listed both apart and joined, where layouts differ in that."""
    owners = {module: name for name, component in model.components().items() for module in component.modules()}
    found = []
    for path, linear in model.linears():
        if not linear.lora_target and owners[linear] != "language":
            continue
        names: dict[tuple[str, ...], list[str]] = defaultdict(list)
        kinds: dict[tuple[str, ...], str | None] = {}
        for layout in family.layouts:
            groups: dict[str, tuple[str, ...]] = defaultdict(tuple)
            for part in linear.outputs:
                groups[published_name(layout, f"{part_path(path, part)}.weight")] += (part,)
            for name, parts in groups.items():
                names[parts].append(name.replace("#.", "").removesuffix(".weight"))
                kinds.setdefault(parts, linear.lora_target if layout is family.layouts[0] else None)
        found += [Projection(owners[linear], path, parts, tuple(own), kinds[parts]) for parts, own in names.items()]
    return found


def targeted(known: Sequence[Projection], component: str, targets: Collection[str]) -> list[Projection]:
    """In the model's order. Of two that share a part, one that is named wins, and then the joined one."""
    own = [each for each in known if each.component == component]
    names = [target for target in targets if target not in KINDS]
    named = sorted((each for each in own if any(map(each.is_named, names))), key=lambda each: -len(each.parts))
    # A connector is neither attention nor MLP, so asking for LoRA on it is enough.
    kinds = KINDS if ALL_LINEAR in targets or (component == "connector" and not named) else targets
    owners: dict[tuple[str, str], Projection] = {}
    for each in (*named, *(each for each in own if each.kind in kinds)):
        if not any((each.path, part) in owners for part in each.parts):
            owners.update({(each.path, part): each for part in each.parts})
    return [each for each in own if owners.get((each.path, each.parts[0])) is each]


def whole_modules(model: Model, family: Family) -> dict[str, set[str]]:
    """The parameters that `modules_to_save` may name, each with all names that it answers to."""
    plain, found = Model(model.config), defaultdict[str, set[str]](set)
    others = (SCORE_HEAD, *(f"{path}." for path, _ in plain.linears()))
    for name, stored in (each for layout in family.layouts for each in stored_tensors(plain, layout).items()):
        parameter = stored.pieces[0].parameter
        if parameter.startswith("decoder.") and not parameter.startswith(others):
            owner = EMBEDDING if parameter == TIED_HEAD and model.config.decoder.tied else parameter
            found[owner].update(endings(name.rpartition(".")[0]))
    return found


def shortest_names(wanted: Iterable[Projection], others: Iterable[Projection]) -> list[str]:
    """Targets that name all of the `wanted`, and none of the `others`."""
    taken = {*KINDS, *(ending for each in others for name in each.names for ending in endings(name))}
    free = ((end for end in endings(each.names[0]) if end not in taken) for each in wanted)
    return list(dict.fromkeys(map(next, free)))


def endings(name: str) -> list[str]:
    """The shortest first."""
    words = name.split(".")
    return [".".join(words[start:]) for start in reversed(range(len(words))) if not words[start].isdigit()]
