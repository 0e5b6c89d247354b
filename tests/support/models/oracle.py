"""transformers on a model folder, used with no further arguments."""

import json
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers.video_utils import load_video


def _fetch_with_pyav(self, videos, sample_indices_fn=None):
    if isinstance(videos, list):
        return list(zip(*(_fetch_with_pyav(self, video, sample_indices_fn) for video in videos), strict=True))
    return load_video(videos, backend="pyav", sample_indices_fn=sample_indices_fn)


hf.BaseVideoProcessor.fetch_videos = _fetch_with_pyav  # its default decoder is another package


class Oracle:
    def __init__(self, model):
        config = Path(model, "config.json") if Path(model).is_dir() else Path(hf_hub_download(model, "config.json"))
        self.sees = "vision_config" in json.loads(config.read_text())
        # Its plain loop over experts shares no kernel with us, and takes sizes that aren't aligned.
        settings = {"dtype": torch.float32, "experts_implementation": "eager"}
        self.model = self.load(model, output_loading_info=True, **settings)
        self.processor = (hf.AutoProcessor if self.sees else hf.AutoTokenizer).from_pretrained(model)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def load(self, folder, **settings):
        loader = hf.AutoModelForImageTextToText if self.sees else hf.AutoModelForCausalLM
        model, info = loader.from_pretrained(folder, **settings)
        assert not any(info.values()), info
        return model

    def inputs(self, messages, prompt=False):
        if not self.sees:
            messages = [{**m, "content": "".join(part["text"] for part in m["content"])} for m in messages]
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def positions(self, messages):
        """[3, T]."""
        inputs = self.inputs(messages)
        if hasattr(self.model.model, "get_rope_index"):
            return self.model.model.get_rope_index(**inputs)[0][:, 0]
        return torch.arange(inputs.input_ids.shape[1]).expand(3, -1)

    @torch.no_grad()
    def logits(self, messages):
        return self.model(**self.inputs(messages)).logits[0]

    def trained(self, messages):
        """Each answer runs from the end of its prompt to its end-of-turn token, before the newline that may follow."""
        mask = torch.zeros(self.inputs(messages)["input_ids"].shape[1], dtype=torch.bool)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                start = self.inputs(messages[:index], prompt=True)["input_ids"].shape[1]
                tokens = self.inputs(messages[: index + 1])["input_ids"][0]
                mask[start : len(tokens) - (self.tokenizer.decode(tokens[-1]) == "\n")] = True
        return mask

    def loss(self, conversations):
        """The mean over all trained tokens."""
        losses = []
        for messages in conversations:
            inputs, trained = self.inputs(messages), self.trained(messages)[1:]
            logits, targets = self.model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:]
            losses.append(torch.nn.functional.cross_entropy(logits[trained], targets[trained], reduction="none"))
        return torch.cat(losses).mean()

    def greedy(self, messages, max_tokens, **settings):
        inputs = self.inputs(messages, prompt=True)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **settings)
        return output[0, inputs["input_ids"].shape[1] :].tolist()


class ScoreOracle(Oracle):
    """transformers' sequence classifier, or where it has none, its backbone under the folder's head."""

    def load(self, folder, **settings):
        self.is_classifier = type(hf.AutoConfig.from_pretrained(folder)) in hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        loader = hf.AutoModelForSequenceClassification if self.is_classifier else hf.AutoModel
        model, info = loader.from_pretrained(folder, **settings)
        if not self.is_classifier:
            assert set(info.pop("unexpected_keys")) == {"score.weight"}
            model.head = torch.nn.Parameter(load_file(Path(folder, "model.safetensors"))["score.weight"].clone())
        assert not any(info.values()), info
        model.get_input_embeddings().padding_idx = None  # the pad token also ends each turn, and we train its row
        return model

    def scores(self, conversations):
        """[conversations, outputs], each from a pass of its own."""
        outputs = [self.model(**self.inputs(messages)) for messages in conversations]
        if self.is_classifier:
            return torch.cat([output.logits for output in outputs])
        return torch.stack([self.model.head @ output.last_hidden_state[0, -1] for output in outputs])
