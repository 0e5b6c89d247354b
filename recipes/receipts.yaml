# Read the company, date, address and total off scanned receipts (SROIE, ICDAR 2019).
# Each scan has four questions, so three of four records take their image from the feature cache.
# Point the two paths at your copy; docs/data.md shows the records.
model: HuggingFaceTB/SmolVLM-256M-Instruct
output: runs/receipts
data:
  train: ../shared/data/receipts/train.jsonl
  validation: ../shared/data/receipts/validation.jsonl
media:
  max_image_tokens: 64  # one 512 px tile; 320 gives four more, and reads small print better
tune:
  language: lora
  lora: {rank: 16, alpha: 32}
train:
  epochs: 1
  batch_size: 8
  lr: 5e-4
eval:
  every: 200            # the last step is always evaluated
  max_records: 320
  max_new_tokens: 96    # addresses are long
