"""The chat formats that `chat_format=` names, as Jinja templates.

Each writes the prompt that llama-cpp-python writes, to the space, so that a program's answers stay
the same. They differ only where that package would drop a system message, or not ask for a reply.
"""

import json
from typing import NamedTuple


class Format(NamedTuple):
    template: str | None
    """None is the model's own."""
    stop: tuple[str, ...] = ()
    """What ends a turn, in case that is not one of the model's ending tokens."""
    describes_named_tool: bool = False
    """Whether a tool that the model must call is described to it, though the template does not."""


def _literal(text: str) -> str:
    return json.dumps(text)


def _turns(system: str, user: str, assistant: str, reply: str, no_system: str = "") -> str:
    """A template from the form of each role's turn, with `{}` for its text.

    `reply` opens the answer, and `no_system` begins a chat that has no system message. With no form
    for `system`, pyllama joins such a message to the user's.
    """
    branches = []
    for role, form in (("system", system), ("user", user), ("assistant", assistant)):
        if form:
            before, after = map(_literal, form.split("{}"))
            branches.append(
                f"message.role == '{role}' %}}{{{{ {before} + message.content + {after} }}}}"
            )
    return (
        f"{{% if messages[0].role != 'system' %}}{{{{ {_literal(no_system)} }}}}{{% endif %}}"
        f"{{% for message in messages %}}{{% if {'{% elif '.join(branches)}"
        "{% else %}{{ raise_exception('this format has no role ' + message.role) }}"
        "{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {_literal(reply)} }}}}{{% endif %}}"
    )


def _tagged(opening: str, closing: str, default_system: str | None) -> str:
    """For the formats in which each turn opens with the name of its role, at `ROLE`."""
    system, user, assistant = (
        opening.replace("ROLE", role) + "{}" + closing for role in ("system", "user", "assistant")
    )
    no_system = "" if default_system is None else system.replace("{}", default_system)
    return _turns(system, user, assistant, opening.replace("ROLE", "assistant"), no_system)


def _chatml(default_system: str | None, *stop: str) -> Format:
    template = _tagged("<|im_start|>ROLE\n", "<|im_end|>\n", default_system)
    return Format(template, ("<|im_end|>", *stop))


# The system message is inside the first [INST], so the user's first turn does not open one.
_LLAMA_2 = """
{%- for message in messages -%}
    {%- if message.role == 'system' -%}
        {{ '[INST] <<SYS>>\\n' + message.content + '\\n<</SYS>> ' }}
    {%- elif message.role == 'user' and loop.first -%}
        {{ ' <s>[INST]' + message.content + '  ' }}
    {%- elif message.role == 'user' and loop.previtem.role == 'system' -%}
        {{ message.content + ' ' }}
    {%- elif message.role == 'user' -%}
        {{ '<s>[INST]' + message.content + '  ' }}
    {%- elif message.role == 'assistant' -%}
        {{ '[/INST]' + message.content + ' </s>' }}
    {%- else -%}
        {{ raise_exception('this format has no role ' + message.role) }}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}[/INST]{%- endif -%}
"""
_VICUNA = (
    "A chat between a curious {0} and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the {0}'s questions."
)

FORMATS = {
    "alpaca": Format(
        _turns("{}\n\n", "### Instruction: {}\n\n", "### Response: {}</s>", "### Response:", "\n\n")
    ),
    "chatml": _chatml(""),
    # pyllama adds its own instructions for tools to any template that has none.
    "chatml-function-calling": _chatml(None)._replace(describes_named_tool=True),
    "gemma": Format(
        _turns(
            "",
            "<start_of_turn>user\n{}<end_of_turn>\n",
            "<start_of_turn>model\n{}<end_of_turn>\n",
            "<start_of_turn>model\n",
        ),
        ("<end_of_turn>",),
    ),
    "llama-2": Format(_LLAMA_2),
    "llama-3": Format(
        _tagged("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>", None), ("<|eot_id|>",)
    ),
    "mistral-instruct": Format(_turns("", "[INST] {}", " [/INST]{}</s>", " [/INST]"), ("</s>",)),
    "openchat": Format(
        _turns(
            "{}<|end_of_turn|><|end_of_turn|>\n",
            "GPT4 Correct User: \n{}<|end_of_turn|>\n",
            "<|end_of_turn|>GPT4 Correct Assistant: \n{}<|end_of_turn|>\n",
            "<|end_of_turn|>GPT4 Correct Assistant: \n",
            "<|end_of_turn|><|end_of_turn|>\n",
        ),
        ("<|end_of_turn|>",),
    ),
    "qwen": _chatml("You are a helpful assistant.", "<|endoftext|>"),
    "vicuna": Format(
        _turns("{} ", "USER: {} ", "ASSISTANT: {}</s>", "ASSISTANT:", _VICUNA.format("user") + " ")
    ),
    "zephyr": Format(
        _turns(
            "<|system|>\n{}</s>\n",
            "<|user|>\n\n{}</s>\n",
            "<|assistant|>\n\n{}</s>\n",
            "<|assistant|>\n\n",
            "<|system|>\n</s>\n",
        ),
        ("</s>",),
    ),
}

# For vision models whose files have no template.
LLAVA = Format(
    _turns("{}", "\nUSER: {}", "\nASSISTANT: {}", "\nASSISTANT: ", _VICUNA.format("human"))
)
MOONDREAM = Format(_turns("", "\n\nQuestion: {}", "\n\nAnswer:{}", "\n\nAnswer:"))
