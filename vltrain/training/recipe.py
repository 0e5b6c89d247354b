"""The recipe: every setting of a run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from vltrain.data.plan import Plan
from vltrain.errors import UserError, suggestion
from vltrain.ops.backends import Wishes
from vltrain.platform.device import Collectives
from vltrain.platform.paths import typed_path
from vltrain.training.recipe_file import Origins, read_recipe

COMPONENTS = ("vision", "connector", "language")
DEFAULT_RATES = {
    "sft": {"lora": 2e-4, "full": 2e-5},
    "classify": {"lora": 2e-4, "full": 2e-5},
    "reward": {"lora": 1e-4, "full": 1e-5},
    "dpo": {"lora": 2e-5, "full": 1e-6},
}
_HEAD_ALONE_RATE = 1e-3


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("Input should name each class once")
    return names


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_name(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int) else value


_NUMBER = BeforeValidator(_not_a_switch)
Count = Annotated[int, _NUMBER, Field(ge=0)]
PositiveCount = Annotated[int, _NUMBER, Field(gt=0)]
Amount = Annotated[float, _NUMBER, Field(ge=0)]
PositiveAmount = Annotated[float, _NUMBER, Field(gt=0)]
Beta = Annotated[float, _NUMBER, Field(ge=0, lt=1)]
Place = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Places = Place | Annotated[list[Place], Field(min_length=1)]
Component = Literal["vision", "connector", "language", "head"]
Metric = Literal["exact_match", "reward", "accuracy", "margin", "macro_f1", "confusion_matrix", "mse", "correlation"]
Name = Annotated[str, BeforeValidator(_as_name)]
Mode = Literal["frozen", "lora", "full"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class Data(Section):
    train: Places
    validation: Places | None = None
    max_length: PositiveCount = 2048
    too_long: Literal["error", "truncate"] = "error"
    on_error: Literal["stop", "skip"] = "stop"


class Video(Section):
    fps: PositiveAmount = 2.0
    max_frames: PositiveCount = 32


class Media(Section):
    max_image_tokens: PositiveCount | None = None
    video: Video = Video()
    feature_cache_mb: Amount = 1024


class Lora(Section):
    rank: PositiveCount = 16
    alpha: PositiveAmount = 32
    targets: Annotated[list[Literal["attention", "mlp", "experts"]], BeforeValidator(_as_list)] = [
        "attention",
        "mlp",
        "experts",
    ]


class Tune(Section):
    vision: Mode = "frozen"
    connector: Mode = "frozen"
    language: Mode = "lora"
    lora: Lora = Lora()

    def trained(self) -> dict[str, str]:
        """The mode of each component that isn't frozen."""
        return {name: getattr(self, name) for name in COMPONENTS if getattr(self, name) != "frozen"}


class Train(Section):
    epochs: PositiveCount = 1
    steps: PositiveCount | None = None
    batch_size: PositiveCount = 8
    micro_batch_tokens: PositiveCount = 4096
    lr: Amount | dict[Component, Amount] | None = None
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: Count = 3
    max_grad_norm: Amount = 1.0
    weight_decay: Amount = 0.0
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    adam_eps: PositiveAmount = 1e-8
    router_aux_loss: Amount | Literal["auto"] = "auto"
    activation_checkpointing: bool | Literal["auto"] = "auto"
    dtype: Dtype = "auto"
    kernels: Wishes = "auto"
    seed: Annotated[Count, Field(lt=2**63)] = 0
    save_every: PositiveCount = 100
    keep_last: PositiveCount | None = None


class Reward(Section):
    margin: Annotated[float, _NUMBER] = 0.0
    center: Amount = 0.0


class Classify(Section):
    problem: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    labels: Annotated[list[Name], Field(min_length=1), AfterValidator(_distinct)] | None = None
    class_weights: Literal["balanced"] | list[PositiveAmount] | dict[Name, PositiveAmount] | None = None


class Dpo(Section):
    beta: PositiveAmount = 0.1


class Parallel(Section):
    tensor: PositiveCount = 1
    expert: PositiveCount = 1
    zero: Literal[1, 2, 3] = 2
    offload: bool = False
    collectives: Collectives = "auto"
    timeout: Annotated[float, _NUMBER, Field(ge=5)] = 120


class Eval(Section):
    every: PositiveCount = 50
    at_start: bool = False
    max_records: PositiveCount = 200
    max_new_tokens: PositiveCount = 64
    metrics: Annotated[list[Metric], BeforeValidator(_as_list)] | None = None
    reward_model: Place | None = None
    best: Literal["loss", Metric] | None = None


class Export(Section):
    dtype: Dtype = "auto"


class Log(Section):
    """Metrics go to metrics.jsonl; these keys only take the values that ask for nothing more."""

    wandb: None = None
    tensorboard: Literal[False] = False


class Recipe(Section):
    """Make one with `Recipe.from_file`, or from the same keys as keyword arguments. See docs/recipes.md."""

    model: Place
    task: Literal["sft", "reward", "classify", "dpo"] = "sft"
    output: Place
    chat_template: Place | None = None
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

    _origins: Origins = PrivateAttr(default_factory=Origins)

    @classmethod
    def from_file(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        """Each override is `key.path=value`, with the value in YAML."""
        values, origins = read_recipe(typed_path(path), overrides, _is_place)
        try:
            recipe = cls.model_validate(values)
        except ValidationError as invalid:
            raise _explain(invalid.errors(), origins) from None
        recipe._origins = origins
        return recipe

    def where(self, key: str) -> str:
        """The file and line that set a key, for a message."""
        return self._origins.of(key)

    def rates(self) -> dict[str, float]:
        """The peak learning rate of each trained component."""
        lr = self.train.lr
        given: dict[Any, float] = (
            lr if isinstance(lr, dict) else {} if lr is None else dict.fromkeys((*COMPONENTS, "head"), lr)
        )
        rates = {name: given.get(name, DEFAULT_RATES[self.task][mode]) for name, mode in self.tune.trained().items()}
        return {"head": given.get("head", rates.get("language", _HEAD_ALONE_RATE)), **rates} if self.scores else rates

    @property
    def scores(self) -> bool:
        """Whether the task trains a score head."""
        return self.task in ("reward", "classify")

    def answer_metrics(self) -> list[str]:
        """Those that need generated answers."""
        listed: list[str] = (
            ["exact_match"] * (self.task == "sft") if self.eval.metrics is None else list(self.eval.metrics)
        )
        wanted = ["exact_match"] * ("exact_match" in listed) + ["reward"] * bool(self.eval.reward_model)
        return [] if self.scores else wanted

    def total_steps(self, records: int) -> int:
        settings = self.train
        return settings.steps or settings.epochs * Plan(records, settings.batch_size, settings.seed).steps_per_epoch

    def filled_in(self) -> dict[str, Any]:
        values, rates = self.model_dump(mode="json"), self.rates()
        values["train"]["lr"] = rates if len(set(rates.values())) != 1 else next(iter(rates.values()))
        if self.eval.metrics is None and self.task == "sft":
            values["eval"]["metrics"] = ["exact_match"]
        return values


def _is_place(key: str) -> bool:
    return key in (
        "model",
        "output",
        "chat_template",
        "data.train",
        "data.validation",
        "eval.reward_model",
        "classify.labels",
    )


def _explain(errors: list[ErrorDetails], origins: Origins) -> UserError:
    # A misspelt key also makes the right one go missing, and the misspelling is the cause.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    section: Any = Recipe
    path = []
    for name in error["loc"]:
        if not (isinstance(section, type) and issubclass(section, Section)):
            break  # the rest names the members of a union
        path.append(str(name))
        known = section.model_fields
        section = known[name].annotation if name in known else None
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        homes = [other for other in _all_keys(Recipe) if other.rpartition(".")[2] == path[-1]]
        cure = f"Did you mean '{homes[0]}'?" if homes else suggestion(path[-1], known)
        return UserError(f"{origins.of(key)}: unknown key '{key}'. {cure}")
    if error["type"] == "missing" and len(path) == len(error["loc"]):
        return UserError(f"{origins.of(key)}: '{'data.train' if key == 'data' else key}' is required. Add it.")
    if error["type"] == "model_type":
        return UserError(
            f"{origins.of(key)}: '{key}' is {error['input']!r}, but must hold keys: {', '.join(section.model_fields)}."
        )
    # Of a union's complaints, the deepest is about the form that the user meant.
    error = max(
        (other for other in errors if other["loc"][: len(path)] == tuple(path)), key=lambda other: len(other["loc"])
    )
    expected = error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    return UserError(f"{origins.of(key)}: {error['input']!r} is not supported for '{key}'. {expected}.")


def _all_keys(section: Any, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += _all_keys(field.annotation, f"{prefix}{name}.")
    return keys
