"""A recipe's sections. The table of keys in docs/recipes.md is made from their docstrings."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from vltrain.ops.backends import KernelOverrides
from vltrain.platform.device import Collectives
from vltrain.training.recipe.values import (
    NUMBER,
    Amount,
    Beta,
    Columns,
    Component,
    Count,
    Dtype,
    Metric,
    Mode,
    Name,
    Place,
    PositiveAmount,
    PositiveCount,
    Section,
    as_list,
    distinct,
)

COMPONENTS = ("vision", "connector", "language")


class Source(Section):
    path: Place
    """A file, folder, glob or hub dataset"""
    weight: PositiveAmount | None = None
    """Its share of each epoch in a [mixture](data.md#mixtures), beside the others' weights"""
    split: Name | None = None
    """Of a folder or a hub dataset. By default the one named like `train` or `validation`"""
    config: Name | None = None
    """Of a hub dataset"""
    columns: Columns | None = None
    """In place of `data.columns`"""
    question: Name | None = None
    """In place of `data.question`"""


def _form(value: Any) -> str:
    return "list" if isinstance(value, list | tuple) else "keys" if isinstance(value, dict | Source) else "path"


_Path = Annotated[Place, Tag("path")]
_Keys = Annotated[Source, Tag("keys")]
_Entries = Annotated[list[Annotated[_Path | _Keys, Discriminator(_form)]], Field(min_length=1), Tag("list")]
Sources = Annotated[_Path | _Keys | _Entries, Discriminator(_form)]


class Data(Section):
    train: Sources
    """A file, folder, glob or hub dataset, one with the keys below, or a list of these: see [data](data.md)"""
    validation: Sources | None = None
    """The same, without weights"""
    columns: Columns = {}
    """Your [columns](data.md#tables) by our names, such as `{question: ask, answer: reply, image: scan}`"""
    question: Name | None = None
    """Asked in every record of a table or image folder that has no question"""
    system: Name | None = None
    """The system prompt of every record that has none"""
    boxes: Literal["pixels", "as_written"] | None = None
    """`pixels` converts the [boxes](data.md#boxes) in a record's text for the model. Unset, they stay as written"""
    max_length: PositiveCount = 2048
    """Tokens per record, media included"""
    too_long: Literal["error", "truncate"] = "error"
    """`truncate` cuts trailing text. It never cuts media, nor a record's whole answer"""
    on_error: Literal["stop", "skip"] = "stop"
    """`skip` leaves bad records out, and lists them in `skipped.txt`"""

    def sources(self, key: str) -> list[Source]:
        given: Any = getattr(self, key) or []
        return [
            Source(path=each) if isinstance(each, str) else each
            for each in (given if _form(given) == "list" else [given])
        ]


class Video(Section):
    fps: PositiveAmount = 2.0
    """Frames sampled per second"""
    max_frames: PositiveCount = 32
    """At most so many frames of a video"""


class Media(Section):
    max_image_tokens: PositiveCount | None = None
    """Feature tokens per [image](data.md#images), and per frame or pair of frames. By default the model's own limit"""
    video: Video = Video()
    feature_cache_mb: Amount = 1024
    """Host memory per rank for a frozen tower's output; 0 turns the cache off"""


class Lora(Section):
    rank: PositiveCount = 16
    """Of each projection's update. There is no dropout"""
    alpha: PositiveAmount = 32
    """The update is scaled by `alpha / rank`"""
    targets: Annotated[list[Literal["attention", "mlp", "experts"]], BeforeValidator(as_list)] = [
        "attention",
        "mlp",
        "experts",
    ]
    """`mlp` includes a shared expert. Never routers, embeddings or the head"""


class Tune(Section):
    vision: Mode = "frozen"
    """The vision tower"""
    connector: Mode = "frozen"
    """What joins the tower to the language model"""
    language: Mode = "lora"
    """The language model"""
    lora: Lora = Lora()
    quantize: Literal["nf4"] | None = None
    """QLoRA: the language model's frozen projections are held in 4 bits. See [quantisation](quantisation.md)"""

    def trained(self) -> dict[str, str]:
        """The mode of each component that isn't frozen."""
        return {name: getattr(self, name) for name in COMPONENTS if getattr(self, name) != "frozen"}


class Train(Section):
    epochs: PositiveCount = 1
    """Passes over the data"""
    steps: PositiveCount | None = None
    """Overrides `epochs`, and runs across them"""
    batch_size: PositiveCount = 8
    """Records per optimizer step, over all ranks. An epoch's last batch is short"""
    micro_batch_tokens: PositiveCount | Literal["auto"] = "auto"
    """The most in one pass. Changes memory and speed, never the result. A longer record goes alone. `auto` fills a
    GPU, and is 4,096 on a CPU, which may stop sooner, at about 1 GB of activations"""
    lr: Amount | dict[Component, Amount] | None = None
    """One rate, or `{vision: ..., connector: ..., language: ..., head: ...}`. By default 2e-4 for LoRA and 2e-5 in
    full; half that for `reward`; 2e-5 and 1e-6 for `dpo`"""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """Of the rate, after the warm-up"""
    warmup_steps: Count = 3
    """Step n of the warm-up has n / `warmup_steps` of the rate, so none is wasted"""
    max_grad_norm: Amount = 1.0
    """0 turns clipping off"""
    weight_decay: Amount = 0.0
    """AdamW's, on matrices only"""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's"""
    adam_eps: PositiveAmount = 1e-8
    """AdamW's"""
    router_aux_loss: Amount | Literal["auto"] = "auto"
    """Weight of the [balancing loss](families.md#mixtures-of-experts); `auto` is the model's"""
    activation_checkpointing: bool | Count | Literal["auto"] = "auto"
    """Whether layers are recomputed in the backward pass, or how many of them. `auto` takes as few as memory demands"""
    dtype: Dtype = "auto"
    """`auto` is `bfloat16` where the device has it, else `float32`. `float16` uses loss scaling"""
    kernels: KernelOverrides = "auto"
    """Overrides the choice of [kernels](kernels.md)"""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """Fixes the order of the records and LoRA's initial values"""
    save_every: PositiveCount = 100
    """Steps between [checkpoints](checkpoints.md). The last step is always saved"""
    keep_last: PositiveCount | None = None
    """How many of the newest checkpoints to keep. By default all"""
    profile: Annotated[list[PositiveCount], BeforeValidator(as_list)] = []
    """Steps, such as `[5, 6]`, whose [trace](#profiling) goes to `profile/` in the run folder"""


class Reward(Section):
    margin: Annotated[float, NUMBER] = 0.0
    """For a pair that has none of its own: see [tasks](scoring.md)"""
    center: Amount = 0.0
    """Weight of a loss that pulls a pair's rewards towards a sum of 0"""


class Classify(Section):
    problem: Literal["auto", "single_label", "multi_label", "regression"] = "auto"
    """`auto` goes by the data's labels"""
    labels: Annotated[list[Name], Field(min_length=1), AfterValidator(distinct)] | None = None
    """The classes, in order. By default those in the data"""
    class_weights: Literal["balanced"] | list[PositiveAmount] | dict[Name, PositiveAmount] | None = None
    """`balanced`, or a weight for each class, as a list or by name"""


class Dpo(Section):
    beta: PositiveAmount = 0.1
    """How strongly the model is held to its reference"""


class Parallel(Section):
    tensor: PositiveCount = 1
    """Ranks that share one copy of the model: see [scaling](scaling.md)"""
    expert: PositiveCount = 1
    """Data-parallel ranks that share one copy of the experts"""
    zero: Literal[1, 2, 3] = 2
    """The ZeRO stage"""
    offload: bool = False
    """Keeps the optimizer's state in host memory"""
    collectives: Collectives = "auto"
    """The library that connects the ranks"""
    timeout: Annotated[float, NUMBER, Field(ge=5)] = 120
    """Seconds without a sign of life from a rank before the job ends; at least 5"""


class Eval(Section):
    every: PositiveCount = 50
    """Steps between evaluations. The last step is always evaluated"""
    at_start: bool = False
    """Also evaluate before training, as step 0"""
    max_records: PositiveCount = 200
    """Of more validation records than this, a fixed random sample over all sources is measured"""
    max_new_tokens: PositiveCount | Literal["auto"] = "auto"
    """The longest answer. `auto` [goes by the references](evaluation.md#long-answers)"""
    metrics: Annotated[list[Metric], BeforeValidator(as_list)] | None = None
    """[Metrics](evaluation.md#metrics) of generated answers; by default `[exact_match]` for `sft`. `[]` gives the loss
    alone, without generating. Other tasks always report [their own](scoring.md#metrics)"""
    split_by: Name | None = None
    """A column. Each metric is also given for each of its values"""
    reward_model: Place | None = None
    """A reward model's export, which scores the generated answers as `eval/reward`"""
    best: Name | None = None
    """`loss` or one of the metrics: [the best step](checkpoints.md#the-best-step) is kept, and exported"""


class Export(Section):
    checkpoint: Literal["auto", "last", "best"] = "auto"
    """The step that is exported. `auto` is the `best` if `eval.best` is set, and else the `last`"""
    dtype: Dtype = "auto"
    """`auto` is the training dtype"""
    check: bool = True
    """Whether the export must [prove itself](exports.md#an-export-proves-itself)"""


class Wandb(Section):
    project: Name = "vltrain"
    """Any key under `log.wandb`, or `log.wandb: true`, turns [Weights & Biases](evaluation.md#loggers) on"""
    entity: Name | None = None
    """The team or user"""
    name: Name | None = None
    """By default the run folder's"""
    group: Name | None = None
    """Of runs"""
    tags: list[Name] | None = None
    """The run's"""
    mode: Literal["online", "offline"] | None = None
    """By default as `WANDB_MODE` says"""
    answers: bool = True
    """Sends a table of validation records, with their images and answers. `false` sends only numbers and the recipe"""


def _switched(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Log(Section):
    report: bool = True
    """Writes [`report.html`](evaluation.md#the-report)"""
    tensorboard: bool = False
    """Writes the curves to `tensorboard/` in the run folder"""
    wandb: Annotated[Wandb | None, BeforeValidator(_switched)] = None
