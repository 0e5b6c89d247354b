# What `make demo` trains: shipping labels to JSON. The demo draws the data first.
model: HuggingFaceTB/SmolVLM-256M-Instruct   # a hub id or a folder
output: runs/demo
data:
  train: runs/demo-data/train.jsonl
  validation: runs/demo-data/validation.jsonl
media:
  max_image_tokens: 64   # one 512 px tile; the export remembers this
tune:
  language: lora         # the tower stays frozen, so each image goes through it only once
train:
  steps: 16
  batch_size: 4
  lr: 1e-3
eval:
  at_start: true         # for the answers before training
  max_new_tokens: 48
