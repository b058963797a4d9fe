"""The tiny model's tokenizer: token N is byte N, then come a few merges, then control tokens."""

from pyllama.testing.models.gguf_file import Value

MERGES = [
    (b"t", b"h"),
    (b"th", b"e"),
    (b" ", b"the"),
    (b"i", b"n"),
    (b"in", b"g"),
    (b"e", b"r"),
    (b"a", b"n"),
    (b"an", b"d"),
    (b" ", b"and"),
    (b"o", b"n"),
    (b"r", b"e"),
    (b"e", b"s"),
    (b"o", b"r"),
    (b"l", b"l"),
    (b"e", b"ll"),
    (b"ell", b"o"),
    (b" ", b"a"),
    (b" ", b"s"),
    (b" ", b"w"),
    (b" ", b" "),
    (b"\n", b"\n"),
    (b"\xc3", b"\xa9"),  # a whole character of two bytes
    (b"\xe2", b"\x82"),  # two thirds of the euro sign
    (b"\xf0", b"\x9f"),  # half an emoji
    (b" ", b"\xc3"),  # a character and a half
]
CONTROL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
]
FIRST_CONTROL = 256 + len(MERGES)
N_VOCAB = FIRST_CONTROL + len(CONTROL)

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_TYPE_NORMAL, _TYPE_CONTROL = 1, 3
# Byte-level BPE spells each byte that is not a visible character with one from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_STAND_INS = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE)}


def control_token(text: str) -> int:
    return FIRST_CONTROL + CONTROL.index(text)


def vocabulary_metadata(markers: tuple[str, ...] = ()) -> dict[str, Value]:
    """The tokenizer's GGUF metadata.

    `markers` are further control tokens, such as those around a picture. They replace the
    fill-in-the-middle tokens, so that the vocabulary keeps its size.
    """
    pieces = [bytes([byte]) for byte in range(256)] + [left + right for left, right in MERGES]
    control = [*CONTROL[: len(CONTROL) - len(markers)], *markers]
    metadata: dict[str, Value] = {
        "tokenizer.ggml.model": "gpt2",
        # Few of llama.cpp's pre-tokenizers both leave spaces as they are, and can take a long run
        # of one character without deep recursion. This one does.
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": [_spell(piece) for piece in pieces] + control,
        "tokenizer.ggml.token_type": [_TYPE_NORMAL] * len(pieces) + [_TYPE_CONTROL] * len(CONTROL),
        "tokenizer.ggml.merges": [f"{_spell(left)} {_spell(right)}" for left, right in MERGES],
        "tokenizer.ggml.bos_token_id": control_token("<s>"),
        "tokenizer.ggml.eos_token_id": control_token("</s>"),
        "tokenizer.ggml.eot_token_id": control_token("<|im_end|>"),
        "tokenizer.ggml.fim_pre_token_id": control_token("<|fim_prefix|>"),
        "tokenizer.ggml.fim_suf_token_id": control_token("<|fim_suffix|>"),
        "tokenizer.ggml.fim_mid_token_id": control_token("<|fim_middle|>"),
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
    return {key: value for key, value in metadata.items() if not (markers and ".fim_" in key)}


def _spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_STAND_INS)
