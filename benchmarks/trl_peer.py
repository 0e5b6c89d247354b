"""A recipe with LoRA on the language model, as a user of TRL would set it up for speed."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from vltrain import Recipe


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


def _sft_trainer(recipe: Recipe, lines: list[str], settings: dict[str, Any], lora: dict[str, Any]) -> Any:
    if recipe.media.max_image_tokens != 64:
        raise SystemExit("The TRL side of SFT is set up only for SmolVLM with max_image_tokens: 64.")
    return SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=recipe.train.dtype),
        SFTConfig(**settings),
        train_dataset=Dataset.from_list(list(map(_prompt_and_completion, lines))).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained(
            recipe.model, do_image_splitting=False, size={"longest_edge": 512}
        ),
        peft_config=LoraConfig(**lora, target_modules=r".*text_model.*_proj"),
    )


def _reward_trainer(recipe: Recipe, lines: list[str], settings: dict[str, Any], lora: dict[str, Any]) -> Any:
    return RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(recipe.model, num_labels=1, dtype=recipe.train.dtype),
        RewardConfig(**settings),
        train_dataset=Dataset.from_list(list(map(json.loads, lines))),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=LoraConfig(**lora, target_modules=r".*_proj", task_type="SEQ_CLS"),
    )


def train(recipe: Recipe, accumulation: int) -> float:
    """Seconds from the start of the first step to the end of the last."""
    if recipe.tune.trained() != {"language": "lora"} or recipe.task not in ("sft", "reward"):
        raise SystemExit("The TRL side is set up only for LoRA on the language model, in sft or reward.")
    settings = {
        "output_dir": recipe.output,
        "per_device_train_batch_size": recipe.train.batch_size // accumulation,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": recipe.train.epochs,
        "learning_rate": recipe.rates()["language"],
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
    lora = {"r": recipe.tune.lora.rank, "lora_alpha": recipe.tune.lora.alpha}
    trainer = (_sft_trainer if recipe.task == "sft" else _reward_trainer)(recipe, lines, settings, lora)
    trainer.add_callback(clock := Clock())
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL did extra work"
    return clock.seconds
