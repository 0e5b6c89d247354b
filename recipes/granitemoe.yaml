# GraniteMoE: LoRA on attention and experts, on the preferred replies of HH-RLHF (Anthropic).
# Point the two paths at your copy; docs/data.md shows the records.
model: ibm-granite/granite-3.1-1b-a400m-instruct
output: runs/granitemoe
data:
  train: ../shared/data/hh-helpful/train.jsonl
  validation: ../shared/data/hh-helpful/validation.jsonl
tune:
  language: lora
  lora: {targets: [attention, experts]}
train:
  router_aux_loss: 0.001           # the model's config asks for none; metrics.jsonl shows each layer's load
eval:
  at_start: true
  max_records: 32
  metrics: []                      # open-ended replies: the loss alone
