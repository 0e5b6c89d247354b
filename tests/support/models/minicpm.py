"""MiniCPM-V 2.6 put together from transformers' and torch's own modules, as an oracle for gradients."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn


class Resampler(nn.Module):
    def __init__(self, tower_width, width):
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.empty(64, width)), nn.Parameter(torch.empty(width, width))
        self.kv_proj, self.attn = nn.Linear(tower_width, width, bias=False), nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=1e-6) for _ in range(3))

    def forward(self, states, rows, columns):
        quarter = self.proj.shape[0] // 4
        row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T[..., None] / 1e4 ** (
            torch.arange(quarter) / quarter
        )
        values = self.ln_kv(self.kv_proj(states))
        keys = values + torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], 1)
        return self.ln_post(self.attn(self.ln_q(self.query), keys, values)[0]) @ self.proj


class MiniCPM(nn.Module):
    def __init__(self, folder, lower_buckets):
        super().__init__()
        config = json.loads((folder / "config.json").read_text())
        vision = {key: value for key, value in config["vision_config"].items() if key != "model_type"}
        self.llm = hf.Qwen2ForCausalLM(hf.Qwen2Config.from_dict({**config, "model_type": "qwen2"}))
        self.vpm = hf.SiglipVisionModel(hf.SiglipVisionConfig(**vision, vision_use_head=False))
        self.resampler = Resampler(vision["hidden_size"], config["hidden_size"])
        self.load_state_dict(load_file(folder / "model.safetensors"))
        self.lower_buckets = lower_buckets

    def buckets(self, count):
        return torch.tensor([70 * i // count - (i in self.lower_buckets.get(str(count), ())) for i in range(count)])

    def forward(self, tokens, views, bounds):
        """`views` are 8-bit arrays [height, width, 3], and `bounds` their token ranges."""
        embeddings = self.llm.get_input_embeddings()(tokens).clone()
        for view, (start, end) in zip(views, bounds, strict=True):
            patches = self.vpm.embeddings.patch_embedding(torch.tensor(view).permute(2, 0, 1) / 127.5 - 1)
            rows, columns = patches.shape[1:]
            table = self.vpm.embeddings.position_embedding(self.buckets(rows)[:, None] * 70 + self.buckets(columns))
            states = self.vpm.encoder((patches.permute(1, 2, 0) + table).flatten(0, 1)[None]).last_hidden_state[0]
            embeddings[start:end] = self.resampler(self.vpm.post_layernorm(states), rows, columns)
        return self.llm(inputs_embeds=embeddings[None]).logits[0]
