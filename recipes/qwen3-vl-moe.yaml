# Qwen3-VL-MoE: LoRA on attention, over four GPUs.
model: Qwen/Qwen3-VL-30B-A3B-Instruct
output: runs/qwen3-vl-moe
data:
  train: data/train.jsonl          # yours; docs/data.md shows the records
  validation: data/validation.jsonl
  max_length: 4096
media:
  max_image_tokens: 768
  video: {fps: 1, max_frames: 8}
tune:
  language: lora
  lora: {targets: [attention]}     # add experts for a much larger adapter
parallel:
  tensor: 4                        # 62 GB of weights; start with --num_gpus 4 or a multiple
