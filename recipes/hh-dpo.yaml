# Preference tuning on HH-RLHF (Anthropic). Point the two paths at your copy.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: dpo
output: runs/hh-dpo
data:
  train: ../shared/data/hh-helpful/train.jsonl
  validation: ../shared/data/hh-helpful/validation.jsonl
tune:
  language: lora        # the reference is then the same model with its adapters off
dpo:
  beta: 0.1             # higher stays closer to the reference
eval:
  max_records: 64
  # reward_model: runs/hh-reward/export     # also generates answers, and has this model score them
