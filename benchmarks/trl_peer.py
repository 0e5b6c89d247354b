"""A one-tile SmolVLM recipe with LoRA on the language model, as a user of TRL would set it up for speed."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer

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


def train(recipe: Recipe) -> float:
    """Seconds from the start of the first step to the end of the last."""
    if recipe.tune.trained() != {"language": "lora"} or recipe.media.max_image_tokens != 64:
        raise SystemExit("The TRL side is set up only for LoRA on the language model, with max_image_tokens: 64.")
    rows = [_prompt_and_completion(line) for line in Path(str(recipe.data.train)).read_text("utf-8").splitlines()]
    settings = SFTConfig(
        output_dir=recipe.output,
        per_device_train_batch_size=recipe.train.batch_size,
        num_train_epochs=recipe.train.epochs,
        learning_rate=recipe.rates()["language"],
        warmup_steps=recipe.train.warmup_steps,
        bf16=recipe.train.dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        max_length=None,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = recipe.tune.lora
    clock = Clock()
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=recipe.train.dtype),
        settings,
        train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
        processing_class=AutoProcessor.from_pretrained(
            recipe.model, do_image_splitting=False, size={"longest_edge": 512}
        ),
        peft_config=LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=r".*text_model.*_proj"),
        callbacks=[clock],
    )
    trainer.train()
    assert not trainer.model.is_gradient_checkpointing, "TRL did extra work"
    return clock.seconds
