"""The recipe: every setting of a run."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, get_args

from pydantic import BeforeValidator, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from vltrain.data.plan import Plan, Position
from vltrain.errors import UserError, suggestion
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.answer_metrics import is_answer_metric
from vltrain.training.evaluation.coverage import JUDGE_METRIC
from vltrain.training.recipe.file import Origins, Overrides, override, read_recipe
from vltrain.training.recipe.kinds import Kind
from vltrain.training.recipe.other_tools import our_name_for
from vltrain.training.recipe.sections.data import Data, Media, Source
from vltrain.training.recipe.sections.results import Eval, Export, Log
from vltrain.training.recipe.sections.tasks import Classify, Dpo, Reward
from vltrain.training.recipe.sections.train import Parallel, Train
from vltrain.training.recipe.sections.tune import COMPONENTS, Tune
from vltrain.training.recipe.values import Name, Place, Section, as_list
from vltrain.training.tasks import DEFAULT_TASK, TaskName, task_named

if TYPE_CHECKING:
    from vltrain.training.tasks.base import Task

_HEAD_LEARNING_RATE = 1e-3  # of a score head on a frozen language model


class Recipe(Section):
    """Make one with `Recipe.from_file`, or from the same keys as keyword arguments. See docs/recipes.md."""

    model: Place
    """The model to start from: a folder or a hub id of a [supported family](families.md)."""
    revision: Name | None = None
    """The branch, tag or commit of a hub model. The default is its main branch."""
    adapter: Place | None = None
    """A LoRA adapter to [go on from](continuing.md#from-an-adapter): ours or PEFT's, a checkpoint or a run folder."""
    new_tokens: Annotated[list[Name], BeforeValidator(as_list)] = []
    """Tokens to [add to the vocabulary](tokens.md#new-tokens). They are trained under LoRA too."""
    task: TaskName = DEFAULT_TASK
    """What to train. `sft` is supervised fine-tuning, `pretrain` takes [plain text](records.md#plain-text), and
    `reward`, `classify` and `dpo` have [a page of their own](scoring.md)."""
    output: Place
    """The [run folder](#the-run-folder)."""
    chat_template: Place | None = None
    """A Jinja file that replaces the model's chat template. It must end each answer with a special token."""
    data: Data
    media: Media = Media()
    tune: Tune = Tune()
    train: Train = Train()
    reward: Reward = Reward()
    classify: Classify = Classify()
    dpo: Dpo = Dpo()
    parallel: Parallel = Parallel()
    eval: Eval = Eval()
    export: Export = Export()
    log: Log = Log()
    callbacks: Annotated[list[Name], BeforeValidator(as_list)] = []
    """Your own [callbacks](python.md#callbacks), each as `file.py:Class`."""

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @model_validator(mode="after")
    def _patience_keeps_the_best(self) -> Self:
        """Or the export would be of a step that is known to be worse."""
        if self.eval.patience and not self.eval.best:
            self.eval = self.eval.model_copy(update={"best": "loss"})
        return self

    @classmethod
    def from_file(cls, path: str | Path, overrides: Overrides = ()) -> Self:
        """The overrides are a mapping such as `{"train.lr": 1e-4}`, or a list such as `["train.lr=1e-4"]`."""
        return cls.of(typed_path(path), overrides)

    @classmethod
    def of(cls, given: "Recipe | Mapping[str, Any] | str | Path", *overrides: Overrides) -> Self:
        """From a recipe, its keys or its file."""
        kind, values, origins = Kind.of(cls), dict[str, Any](), Origins()
        if isinstance(given, Recipe):
            values, origins = given.model_dump(exclude_unset=True), deepcopy(given._origins)
        elif isinstance(given, Mapping):
            override(values, Origins(), given, kind)
        elif isinstance(given, str | Path):
            values, origins = read_recipe(typed_path(given), kind)
        else:
            raise UserError(f"a recipe is a path, a mapping or a vltrain.Recipe, and not a {type(given).__name__}.")
        for each in overrides:
            override(values, origins, each, kind)
        return cls.from_values(values, origins)

    @classmethod
    def from_values(cls, values: dict[str, Any], origins: Origins) -> Self:
        try:
            recipe = cls.model_validate(values)
        except ValidationError as invalid:
            raise _explain(invalid.errors(), origins) from None
        recipe._origins = origins
        return recipe

    def where(self, key: str) -> str:
        """The file and line that set a key, for a message."""
        return self._origins.of(key)

    @property
    def task_class(self) -> type["Task"]:
        return task_named(self.task)

    def learning_rates(self) -> dict[str, float]:
        """The peak learning rate of each trained component."""
        lr = self.train.lr
        given: dict[Any, float] = {}
        if lr is not None:
            given = lr if isinstance(lr, dict) else dict.fromkeys((*COMPONENTS, "head"), lr)
        defaults: dict[str, float] = self.task_class.learning_rates._asdict()
        rates = {name: given.get(name, defaults[mode]) for name, mode in self.tune.trained().items()}
        if not self.scores:
            return rates
        return {"head": given.get("head", rates.get("language", _HEAD_LEARNING_RATE)), **rates}

    @property
    def scores(self) -> bool:
        """Whether the task trains a score head."""
        return self.task_class.records.is_scored

    @property
    def exports_best(self) -> bool:
        return bool(self.eval.best) and self.export.checkpoint != "last"

    def answer_metrics(self) -> list[str]:
        """Those that need generated answers, as the recipe spells them."""
        task = self.task_class
        if not task.generates:
            return []
        listed = task.answer_metrics if self.eval.metrics is None else self.eval.metrics
        wanted = [name for name in dict.fromkeys(listed) if is_answer_metric(name)]
        return [*wanted, JUDGE_METRIC] if self.eval.reward_model else wanted

    def total_steps(self, records: int, start: Position = Position()) -> int:  # noqa: B008 (a tuple)
        settings = self.train
        return settings.steps or Plan(records, settings.batch_size, settings.seed, start=start).last_step(
            settings.epochs
        )

    def filled_in(self) -> dict[str, Any]:
        values, rates = self.model_dump(mode="json"), self.learning_rates()
        values["train"]["lr"] = rates if len(set(rates.values())) != 1 else next(iter(rates.values()))
        if self.eval.metrics is None and self.task_class.answer_metrics:
            values["eval"]["metrics"] = list(self.task_class.answer_metrics)
        return values


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key holds, or may hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def _explain(errors: list[ErrorDetails], origins: Origins) -> UserError:
    # A misspelt key also makes the right one go missing, and the misspelling is the cause.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    section: Any = Recipe
    path, steps = [], list(error["loc"])
    while steps and section:
        path.append(name := str(steps.pop(0)))
        known = section.model_fields
        section = section_in(known[name].annotation) if name in known else None
        if section is Source:  # these steps name its form, and its place in a list
            steps = steps[steps.index("keys") + 1 :] if "keys" in steps else []
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        cure = _home_of(path) or suggestion(path[-1], known)
        # Another tool's whole file would otherwise take an attempt for each key.
        others = [each["loc"] for each in errors if each["type"] == "extra_forbidden" and each is not error]
        more = "".join(f"\n  {other[-1]}: {_home_of(other) or 'It is unknown too.'}" for other in others)
        return UserError(f"{origins.of(key)}: unknown key '{key}'. {cure}{more}")
    if error["type"] == "missing" and not steps:
        return UserError(f"{origins.of(key)}: '{'data.train' if key == 'data' else key}' is required. Add it.")
    if error["type"] == "model_type":
        return UserError(
            f"{origins.of(key)}: '{key}' is {error['input']!r}, but must hold keys: {', '.join(section.model_fields)}."
        )
    # Of a union's complaints, the deepest is about the form that the user meant.
    error = max(
        (other for other in errors if other is error or other["loc"][: len(path)] == tuple(path)),
        key=lambda other: len(other["loc"]),
    )
    expected = error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    return UserError(f"{origins.of(key)}: {error['input']!r} is not supported for '{key}'. {expected}.")


def _home_of(path: Sequence[Any]) -> str | None:
    """Advice on a key that is another tool's, or in another section. `eval.steps` is taken as `eval_steps`."""
    name = str(path[-1])
    homes = (f"Did you mean '{key}'?" for key in _all_keys(Recipe) if key.rpartition(".")[2] == name)
    return our_name_for(name) or our_name_for("_".join(map(str, path[-2:]))) or next(homes, None)


def _all_keys(section: Any, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += _all_keys(field.annotation, f"{prefix}{name}.")
    return keys
