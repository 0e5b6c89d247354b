"""The `tune` section that trains exactly what an adapter holds."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.lora import LoraSettings, alpha_of
from vltrain.checkpoint.adapters.reading import StoredAdapter
from vltrain.checkpoint.adapters.targets import Projection, projections, shortest_names, targeted, whole_modules
from vltrain.checkpoint.adapters.writing import CONFIG_FILE
from vltrain.checkpoint.loading import some_of
from vltrain.checkpoint.names import EMBEDDING, SCORE_HEAD, TIED_HEAD, part_path
from vltrain.errors import UserError
from vltrain.models.model import Model
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sections.tune import COMPONENTS, Tune

_NAMING_KEYS = ("targets", "rank_pattern", "alpha_pattern", "modules_to_save")  # several spellings mean the same


def cannot_go_on(fault: str) -> NoReturn:
    raise UserError(f"{fault}, so it can't be trained further. Merge it with vltrain export, and name that as model.")


class AdapterSettings:
    """They are read off its tensors, so PEFT's ways of choosing layers, such as a regex, need no reading of ours."""

    def __init__(self, stored: StoredAdapter) -> None:
        self._stored, self._model = stored, Model(stored.folder.config)
        self._known = projections(self._model, stored.folder.family)
        self._modules = whole_modules(self._model, stored.folder.family)
        self._tuned = self._ranks_and_scales()
        self._sources = stored.whole_in(self._model)
        listed = stored.config.get("modules_to_save") or ()
        # PEFT saves these whole after a resize, or just in case, also where it didn't train them.
        held = [name for name in (EMBEDDING, TIED_HEAD) if name in self._sources]
        self.untrained = [name for name in held if self._modules[self._owner(name)].isdisjoint(listed)]
        self._whole = {name for name in self._sources if name not in self.untrained and not name.startswith(SCORE_HEAD)}
        self._modes = {component: self._mode_of(component) for component in COMPONENTS}
        self._check_whole()
        if type(rank := stored.config.get("r", 8)) is not int or rank < 1:
            raise UserError(f"r in {CONFIG_FILE} is {rank!r}, which is no rank. Restore the file.")
        if float(stored.config.get("lora_alpha", 8)) <= 0 or any(scale <= 0 for _, scale in self._tuned.values()):
            cannot_go_on("its alpha is not positive")

    def whole_value(self, parameter: str) -> Tensor:
        """Of one that the adapter replaces, undivided."""
        return self._stored.whole_value(self._model, parameter, self._sources[parameter])

    def _owner(self, parameter: str) -> str:
        return EMBEDDING if parameter == TIED_HEAD and self._model.config.decoder.tied else parameter

    def _ranks_and_scales(self) -> dict[Projection, tuple[int, float]]:
        updates, tuned = dict(self._stored.updates), {}
        for each in self._known:
            own = self._stored.updates.get(part_path(each.path, each.parts[0]), ())
            if own and own[0].parts == each.parts:
                if len({update.scale for update in own}) > 1:
                    cannot_go_on(f"its experts differ in their scale for {each.names[0]}")
                tuned[each] = max(update.rank for update in own), own[0].scale
                for part in each.parts:
                    del updates[part_path(each.path, part)]
        if updates:
            cannot_go_on(f"it has LoRA on {some_of(sorted(updates))}, which no run tunes so")
        return tuned

    def _parameters_of(self, component: str) -> set[str]:
        module = self._model.components().get(component)
        inside = set(module.parameters()) if module else set()
        named = self._model.named_parameters(remove_duplicate=False)
        return {name for name, each in named if each in inside and not name.startswith(SCORE_HEAD)}

    def _mode_of(self, component: str) -> str:
        if any(each.component == component for each in self._tuned):
            return "lora"
        return "full" if (own := self._parameters_of(component)) and own <= self._whole else "frozen"

    def _check_whole(self) -> None:
        stored, is_lora = self._stored, self._modes["language"] == "lora"
        left = self._whole.difference(
            *(self._parameters_of(name) for name, mode in self._modes.items() if mode == "full")
        )
        if odd := [name for name in sorted(left) if not (is_lora and self._owner(name) in self._modules)]:
            names = some_of([self._sources[name][0][0].name for name in odd])
            cannot_go_on(f"it trains {names} in full, and not the rest of that component")
        if stored.rows and not is_lora:
            cannot_go_on("it has token rows, and no LoRA on the language model")
        if self._model.config.decoder.tied and (held := self._whole & {EMBEDDING, TIED_HEAD}):
            values = list(map(self.whole_value, held))
            if len(values) == 1 or not torch.equal(*values):
                cannot_go_on("it has parted the head from the embedding, which the model ties")

    def _lora(self, has_head: bool) -> dict[str, Any]:
        config, tuned = self._stored.config, self._tuned
        rslora, rank, alpha = bool(config.get("use_rslora")), config.get("r", 8), float(config.get("lora_alpha", 8))
        others = [each for each in self._known if self._modes[each.component] == "lora" and each not in tuned]
        saved = {self._owner(name) for name in self._whole} if self._modes["language"] == "lora" else set()
        taken = set[str]().union(*(names for name, names in self._modules.items() if name not in saved))
        kept = [
            names - taken for name, names in self._modules.items() if name in saved and (has_head or name != TIED_HEAD)
        ]
        return {
            **{"rank": rank, "alpha": alpha, "rslora": rslora, "dora": bool(config.get("use_dora"))},
            "targets": shortest_names(tuned, others),
            "rank_pattern": _pattern({each: own for each, (own, _) in tuned.items()}, rank),
            "alpha_pattern": _pattern({each: alpha_of(by, own, rslora) for each, (own, by) in tuned.items()}, alpha),
            "modules_to_save": list({min(own, key=lambda name: ("head" in name, len(name))): None for own in kept}),
        }

    def _effect(self, lora: Mapping[str, Any]) -> tuple[Collection[Any], ...]:
        settings = LoraSettings(**lora, seed=0)
        components = [name for name, mode in self._modes.items() if mode == "lora"]
        tuned = [each for component in components for each in targeted(self._known, component, settings.targets)]
        return (
            [(each, settings.rank_of(each), f"{settings.scale_of(each):.9g}") for each in tuned],
            [name for name, own in self._modules.items() if not own.isdisjoint(settings.modules_to_save)],
        )

    def tune_for(self, recipe: Recipe) -> Tune:
        """What the recipe gives must agree. The dropout is its own, as the learning rate is."""
        stored, given, lora = self._stored, recipe.tune, self._lora(has_head=not recipe.scores)
        for key in _NAMING_KEYS:
            if self._effect(spelt := {**lora, key: getattr(given.lora, key)}) == self._effect(lora):
                lora = spelt
        # Other tools don't record whether they quantised the base.
        tune = {**self._modes, "quantize": stored.settings.get("quantize") if stored.settings else given.quantize}
        for prefix, section, values in (("tune", given, tune), ("tune.lora", given.lora, lora)):
            for key in (key for key in values if key in section.model_fields_set):
                if (asked := getattr(section, key)) != values[key]:
                    raise UserError(
                        f"{recipe.where(f'{prefix}.{key}')}: {prefix}.{key} is {_shown(asked)}, but the adapter "
                        f"{recipe.adapter} has {_shown(values[key])}. Leave the key out. To train with another value, "
                        "merge the adapter with vltrain export, and name that as model."
                    )
        return Tune.model_validate({**tune, "lora": given.lora.model_dump(exclude_unset=True) | lora})


def _pattern(values: Mapping[Projection, float], usual: float) -> dict[str, float]:
    pattern: dict[str, float] = {}
    for value in sorted(each for each in set(values.values()) if not math.isclose(each, usual)):
        alike = [each for each, own in values.items() if own == value]
        pattern |= dict.fromkeys(shortest_names(alike, values.keys() - alike), value)
    return pattern


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{some_of(value)}]"
    return "none" if value in (None, {}) else f"{value:g}" if isinstance(value, float) else str(value).lower()
