# Qwen2-MoE (Qwen1.5-MoE): LoRA on attention, the shared expert and all 60 routed experts.
model: Qwen/Qwen1.5-MoE-A2.7B-Chat
output: runs/qwen2-moe
data:
  train: data/train.jsonl          # yours; docs/data.md shows the records
  validation: data/validation.jsonl
tune:
  language: lora
  lora: {rank: 8, alpha: 16, targets: [attention, mlp, experts]}   # mlp is the shared expert
train:
  batch_size: 32
  router_aux_loss: auto            # the model's own weight, 0.001
parallel:
  tensor: 2                        # 29 GB of weights; start with --num_gpus 2 or a multiple
  # expert: 4                      # with 8 GPUs or more, each holds 15 of the experts
