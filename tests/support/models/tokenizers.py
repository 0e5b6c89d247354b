"""Small byte-level tokenizers and chat templates for the tiny checkpoints."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# " a" straddles the start of an answer in the Idefics3 template.
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n"), ("e", "r")]

CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)

QWEN_VL_TOKENS = [*CHATML_TOKENS, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_VL = CHATML.replace(
    "{{ m.content }}",
    "{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' ~ p.type ~ '_pad|><|vision_end|>' }}{% endfor %}",
)

IDEFICS_TOKENS = [
    *CHATML_TOKENS,
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
IDEFICS = (
    "<|im_start|>{% for m in messages %}{{ m.role | upper }}: {% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<' ~ p.type ~ '>' }}{% endfor %}<end_of_utterance>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def make_tokenizer(special, template, eos, **named):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in MERGES)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*special, "<|box_start|>"])
    # Padding is the end-of-turn token, so that masking by id instead of by position would show.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token=eos, pad_token=eos, **named
    )
