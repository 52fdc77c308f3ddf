"""Small tokenizers and chat templates that behave as those of well-known models do."""

from support import prose
from support.huggingface import tokenizers, transformers

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<start_of_turn>", "<end_of_turn>"]
_ALTERNATING = (
    "{% if (m.role == 'user') != loop.index0 is even %}{{ raise_exception('Roles must alternate') }}{% endif %}"
)
_SPLIT_SYSTEM = "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
_TURNS = "{% for m in messages[1 if system else 0:] %}"

# Each template, with the text that is trained for an answer.
TEMPLATES = {
    "chatml": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nthe cat is helpful<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        "{}<|im_end|>",
    ),
    "llama2": (
        f"{_SPLIT_SYSTEM}{_TURNS}{_ALTERNATING}"
        "{% if m.role == 'user' %}{{ bos_token }}[INST] {% if loop.first and system %}<<SYS>>{{ system }}<</SYS>> "
        "{% endif %}{{ m.content.strip() }} [/INST]{% else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}"
        "{% endfor %}",
        "{} </s>",
    ),
    "llama3": (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n\n{% generation %}{{ m.content | trim }}"
        "{% endgeneration %}<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}",
        "{}<|eot_id|>",
    ),
    "mistral": (  # the system message goes into the last turn of the user
        f"{{{{ bos_token }}}}{_SPLIT_SYSTEM}{_TURNS}{_ALTERNATING}"
        "{% if m.role == 'user' %}[INST] {% if system and loop.revindex < 3 %}{{ system }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        "{}</s>",
    ),
    "gemma": (
        f"{{{{ bos_token }}}}{_SPLIT_SYSTEM}{_TURNS}{_ALTERNATING}"
        "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ system if loop.first else '' }}"
        "{{ m.content | trim }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n"
        "{% endif %}",
        "{}<end_of_turn>",
    ),
}
# Only the last answer keeps its reasoning, and gets an empty one if it has none.
QWEN3 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '' }}\n"
    "</think>\n\n{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_tokenizer(folder, kind="bytes", template=None):
    """A BPE tokenizer that puts <s> before a text. It marks spaces as GPT-2's does, or as SentencePiece does."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="always")
        backend.decoder, alphabet = tokenizers.decoders.Metaspace(), ["\n", *map(chr, range(33, 127))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(prose(30).splitlines(), trainer)
    backend.add_tokens(["<think>", "</think>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*texts, system=None):
    """The messages of a conversation in which the user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages
