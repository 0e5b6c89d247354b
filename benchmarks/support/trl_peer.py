"""A recipe, as a user of TRL would set it up for speed."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from benchmarks.support.random_models import TARGETS
from vltrain import Recipe
from vltrain.checkpoint.folder import ModelFolder
from vltrain.training.tasks.reward import Reward
from vltrain.training.tasks.sft import Supervised


class Clock(TrainerCallback):
    def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def _prompt_and_completion(line: str) -> dict[str, Any]:
    record = json.loads(line)
    question, answer = record["messages"]
    question["content"] = question["content"].removeprefix("<image>")
    return {"prompt": [question], "completion": [answer], "images": record["images"]}


def _vision_trainer(
    recipe: Recipe, weights: str, lines: list[str], settings: dict[str, Any], lora: dict[str, Any]
) -> Any:
    if recipe.media.max_image_tokens != 64:
        raise SystemExit("The TRL side of SFT is set up only for SmolVLM with max_image_tokens: 64.")
    return SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=weights),
        SFTConfig(**settings),
        train_dataset=Dataset.from_list(list(map(_prompt_and_completion, lines))).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained(
            recipe.model, do_image_splitting=False, size={"longest_edge": 512}
        ),
        peft_config=LoraConfig(**lora, target_modules=f".*text_model{_modules(recipe)}") if lora else None,
    )


def _text_trainer(
    recipe: Recipe, weights: str, lines: list[str], settings: dict[str, Any], lora: dict[str, Any]
) -> Any:
    records = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in map(json.loads, lines)]
    return SFTTrainer(
        AutoModelForCausalLM.from_pretrained(recipe.model, dtype=weights),
        SFTConfig(**settings),
        train_dataset=Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=LoraConfig(**lora, target_modules=_modules(recipe), task_type="CAUSAL_LM") if lora else None,
    )


def _modules(recipe: Recipe) -> str:
    return f".*({'|'.join(TARGETS[target] for target in recipe.tune.lora.targets if target in TARGETS)})"


def _reward_trainer(
    recipe: Recipe, weights: str, lines: list[str], settings: dict[str, Any], lora: dict[str, Any]
) -> Any:
    return RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(recipe.model, num_labels=1, dtype=weights),
        RewardConfig(**settings),
        train_dataset=Dataset.from_list(list(map(json.loads, lines))),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=LoraConfig(**lora, target_modules=_modules(recipe), task_type="SEQ_CLS") if lora else None,
    )


def train(recipe: Recipe, accumulation: int, weights: str) -> float:
    """Seconds from the start of the first step to the end of the last. It holds its weights in the dtype `weights`."""
    is_lora = recipe.tune.trained() == {"language": "lora"}
    has_peer = recipe.task_class in (Supervised, Reward)
    if not (is_lora or list(recipe.tune.trained().values()) == ["full"] * 3) or not has_peer:
        raise SystemExit("The TRL side is set up for sft and reward, with LoRA on the language model or all in full.")
    if is_lora and "experts" in recipe.tune.lora.targets and ModelFolder(recipe.model).config.experts:
        raise SystemExit("The TRL side has no LoRA on experts. Add tune.lora.targets=attention.")
    settings = {
        "output_dir": recipe.output,
        "per_device_train_batch_size": recipe.train.batch_size // accumulation,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": recipe.train.epochs,
        "learning_rate": recipe.learning_rates()["language"],
        "warmup_steps": recipe.train.warmup_steps,
        "bf16": recipe.train.dtype == "bfloat16",
        "use_cpu": not torch.cuda.is_available(),
        "activation_checkpointing": False,
        "max_length": None,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    lines = Path(str(recipe.data.train)).read_text("utf-8").splitlines()
    lora = {"r": recipe.tune.lora.rank, "lora_alpha": recipe.tune.lora.alpha} if is_lora else {}
    supervised = _vision_trainer if "images" in json.loads(lines[0]) else _text_trainer
    make_trainer = supervised if recipe.task_class is Supervised else _reward_trainer
    trainer = make_trainer(recipe, weights, lines, settings, lora)
    trainer.add_callback(clock := Clock())
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL did extra work"
    return clock.seconds
