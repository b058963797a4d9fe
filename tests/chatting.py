"""Messages, tools and a template for the tests of `chat` and of the commands that use it."""

from pyllama.chat import format
from pyllama.chat.options import Chat


def user(text):
    return {"role": "user", "content": text}


def _tool(name, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    _tool("book", room={"type": "string", "maxLength": 8}),
    _tool("lights", on={"type": "boolean"}),
]
CALL = b'<tool_call>[{"name": "book", "arguments": {"room": "007"}}]</tool_call>'

REASONING_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def prepare(model, messages, **options):
    return format.prepare(model, Chat(messages, **options))
