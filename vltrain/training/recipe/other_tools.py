"""What vltrain has for the settings of transformers, TRL, PEFT, ms-swift, LLaMA-Factory and Axolotl."""

# Their names, by our key.
RENAMED = {
    "model": "model_name_or_path base_model model_name model_id",
    "revision": "model_revision",
    "adapter": "adapter_name_or_path adapters lora_model_dir peft_model",
    "new_tokens": "new_special_tokens add_tokens add_special_tokens additional_special_tokens",
    "task": "stage rlhf_type task_type",
    "output": "output_dir",
    "chat_template": "chat_template_path chat_template_jinja",
    "data.train": "dataset datasets dataset_name train_dataset train_file data_path",
    "data.validation": "val_dataset eval_dataset validation_file test_datasets",
    "data.validation_split": "val_size val_set_size split_dataset_ratio test_size validation_split_percentage",
    "data.max_records": "max_samples max_train_samples",
    "data.media_root": "media_dir image_dir image_folder image_root",
    "data.system": "default_system system_prompt",
    "data.max_length": "cutoff_len max_seq_length max_seq_len sequence_len model_max_length",
    "data.too_long": "truncation_strategy truncation_mode",
    "media.video.fps": "video_fps",
    "media.video.max_frames": "video_maxlen",
    "tune.language": "finetuning_type train_type tuner_type use_peft freeze_llm freeze_language_model",
    "tune.vision": "freeze_vit freeze_vision_tower",
    "tune.connector": "freeze_aligner freeze_multi_modal_projector",
    "tune.quantize": "load_in_4bit quantization_bit quant_bits",
    "tune.lora.rank": "r lora_r lora_rank",
    "tune.lora.alpha": "lora_alpha",
    "tune.lora.dropout": "lora_dropout",
    "tune.lora.rslora": "use_rslora peft_use_rslora",
    "tune.lora.dora": "use_dora peft_use_dora",
    "tune.lora.targets": "target_modules lora_target lora_target_modules",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_steps",
    "train.batch_size": "global_batch_size",
    "train.lr": "learning_rate vit_lr aligner_lr",
    "train.schedule": "lr_scheduler_type lr_scheduler",
    "train.adam_betas": "adam_beta1 adam_beta2",
    "train.adam_eps": "adam_epsilon",
    "train.dtype": "bf16 fp16 torch_dtype",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.router_aux_loss": "router_aux_loss_coef moe_aux_loss_coef",
    "train.save_every": "save_steps save_strategy",
    "train.keep_last": "save_total_limit",
    "dpo.beta": "pref_beta dpo_beta",
    "dpo.loss": "loss_type pref_loss",
    "dpo.sft_weight": "pref_ftx rpo_alpha loss_weights",
    "parallel.zero": "deepspeed fsdp",
    "parallel.tensor": "tensor_parallel_size",
    "eval.every": "eval_steps eval_strategy evaluation_strategy",
    "eval.at_start": "eval_on_start",
    "eval.metrics": "predict_with_generate compute_metrics",
    "eval.best": "metric_for_best_model load_best_model_at_end",
    "eval.patience": "early_stopping_patience early_stopping_steps early_stop_interval",
    "log.wandb.project": "wandb_project",
    "log.wandb.name": "run_name",
}
_EXPLAINED = {
    "per_device_train_batch_size gradient_accumulation_steps micro_batch_size": (
        "Set train.batch_size to the records in one step over all GPUs: the batch size for each device, times the "
        "accumulation steps, times the GPUs. Accumulation is automatic."
    ),
    "resume_from_checkpoint": "Remove it: the same command resumes a run. train.resume_from branches into a new one.",
    "template": "Remove it: the model's own chat template is used, unless chat_template names a Jinja file.",
    "modules_to_save additional_target": "Set tune.connector or tune.vision to full. Rows of new_tokens are trained.",
    "max_pixels image_max_pixels": "Set media.max_image_tokens, which counts an image's tokens and not its pixels.",
    "report_to": "Set log.tensorboard or log.wandb.",
    "push_to_hub hub_model_id": "Remove it, and run vltrain export --push after training.",
    "optim optimizer": "Remove it: the optimizer is always AdamW.",
    "packing sample_packing padding_free group_by_length": "Remove it: records are always packed without padding.",
    "logging_steps logging_strategy plot_loss": "Remove it: every step is logged, and plotted in the report.",
    "per_device_eval_batch_size": "Remove it: evaluation fills its batches by itself.",
    "assistant_only_loss completion_only_loss": "Remove it: only the answers are trained.",
    "attn_impl attn_implementation flash_attn use_liger_kernel": "Remove it: the fastest kernels are the default.",
    "trust_remote_code": "Remove it: no code from a model's folder is run.",
    "do_train do_eval dataloader_num_workers preprocessing_num_workers": "Remove it: it is automatic.",
    "overwrite_output_dir overwrite_cache": "Remove it: a run resumes, and is never overwritten.",
}
_ADVICE = {
    **{theirs: f"vltrain's key is '{ours}'." for ours, names in RENAMED.items() for theirs in names.split()},
    **{theirs: advice for names, advice in _EXPLAINED.items() for theirs in names.split()},
}


def our_name_for(theirs: str) -> str | None:
    """As a sentence."""
    return _ADVICE.get(theirs.lstrip("-").replace("-", "_"))
