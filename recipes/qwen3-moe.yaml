# Qwen3-MoE: LoRA on attention only, which keeps the adapter small beside 128 experts a layer.
model: Qwen/Qwen3-30B-A3B
output: runs/qwen3-moe
data:
  train: data/train.jsonl          # yours; docs/data.md shows the records
  validation: data/validation.jsonl
tune:
  language: lora
  lora: {targets: [attention]}
train:
  batch_size: 32
parallel:
  tensor: 4                        # start with --num_gpus 4 or a multiple
