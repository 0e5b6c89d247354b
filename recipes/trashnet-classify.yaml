# A classifier for photos of waste (TrashNet, by Gary Thung and Mindy Yang). Its six classes come from the labels.
# Point the two paths at your copy; docs/scoring.md shows the records.
model: HuggingFaceTB/SmolVLM-256M-Instruct
task: classify
output: runs/trashnet-classify
data:
  train: ../shared/data/trashnet/train.jsonl
  validation: ../shared/data/trashnet/validation.jsonl
media:
  max_image_tokens: 64  # one 512 px tile
train:
  epochs: 2
  lr: 5e-4
eval:
  every: 75             # an epoch
