# SmolVLM2: LoRA on the language model, for questions about video.
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
output: runs/smolvlm2
data:
  train: data/train.jsonl          # yours; docs/data.md shows the records
  validation: data/validation.jsonl
media:
  video: {fps: 1, max_frames: 8}   # a frame is one tile of 64 tokens
tune:
  language: lora
train:
  epochs: 3                        # from the second on, the clips come from the feature cache
