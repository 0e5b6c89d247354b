# Sort photos of waste into six categories (TrashNet, by Gary Thung and Mindy Yang).
# Point the two paths at your copy; docs/data.md shows the records.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output: runs/trashnet
data:
  train: ../shared/data/trashnet/train.jsonl
  validation: ../shared/data/trashnet/validation.jsonl
media:
  max_image_tokens: 64  # one 512 px tile
tune:
  language: lora        # the tower and connector stay frozen
  lora: {rank: 16, alpha: 32}
train:
  epochs: 1
  batch_size: 8
  lr: 5e-4
eval:
  every: 100            # the last step is always evaluated
  max_new_tokens: 8
