# A judge of answers about a photo. Make the pairs first, from TrashNet (by Gary Thung and Mindy Yang):
#   python recipes/label_pairs.py ../shared/data/trashnet runs/trashnet-pairs
model: HuggingFaceTB/SmolVLM-256M-Instruct
task: reward
output: runs/trashnet-reward
data:
  train: runs/trashnet-pairs/train.jsonl
  validation: runs/trashnet-pairs/validation.jsonl
media:
  max_image_tokens: 64  # one 512 px tile
train:
  epochs: 2
  lr: 5e-4
reward:
  center: 0.01          # keeps rewards near zero, which the pairs alone don't fix
eval:
  every: 150            # the last step
