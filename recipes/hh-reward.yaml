# A reward model for helpfulness, on HH-RLHF (Anthropic). Point the two paths at your copy.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: reward
output: runs/hh-reward
data:
  train: ../shared/data/hh-helpful/train.jsonl
  validation: ../shared/data/hh-helpful/validation.jsonl
train:
  steps: 80             # 640 pairs, to suit a CPU; on a GPU use epochs
  lr: 2e-4
eval:
  every: 80
  max_records: 250
