# Llama and SmolLM2: every weight of a small model, on chat records.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/llama
data:
  train: data/train.jsonl          # yours; docs/data.md shows the records
  validation: data/validation.jsonl
tune:
  language: full
train:
  epochs: 2
  batch_size: 32
  lr: 5e-5
  schedule: cosine
parallel:
  tensor: 1                        # this model has 3 KV heads: 1, 3 or 9
