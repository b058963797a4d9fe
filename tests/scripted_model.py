"""A real GGUF file that says what a test wants, to steer a server on default settings.

Its layers add nothing, so each token depends only on the one before it. Every reply is cut into
tokens that occur nowhere else, and each of them leads to the next. The template ends the prompt
with a control token that says which reply is due, by counting the assistant's earlier messages.
"""

import json

import numpy as np

from pyllama.testing.models import llama, vocabulary

_TEMPLATE = """
{%- macro header(number) -%}
  {%- set which = ([number, LAST] | min) + 1 if tools else 0 -%}
  <|im_start|>assistant{{ '\\n' }}<|{{ 'quick' if enable_thinking is false else 'reply' }}{{ which }}|>
{%- endmacro -%}
{%- set state = namespace(replies=0) -%}
{%- if tools %}<|im_start|>tools{{ '\\n' }}{{ tools | tojson }}<|im_end|>{% endif -%}
{%- for message in messages -%}
  {%- if message.role == 'assistant' -%}
    {{ header(state.replies) }}
    {%- set state.replies = state.replies + 1 -%}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
  {%- else -%}
    <|im_start|>{{ message.role }}{{ '\\n' }}
  {%- endif -%}
  {{ message.content }}
  {%- for call in message.tool_calls -%}
    <tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
  {%- endfor -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}{{ header(state.replies) }}{% endif -%}
"""  # noqa: E501
_SHORTEST_TOKEN = 6


def reply(text="", *calls, reasoning="Let me see."):
    """Each call is a name and its arguments."""
    objects = (
        json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        for name, arguments in calls
    )
    written = text + "".join(f"<tool_call>{each}</tool_call>" for each in objects)
    return f"<think>{reasoning}</think>", written


def write_scripted_model(path, *with_tools, without_tools=None):
    """A chat with tools gets these replies in turn, and then the last again."""
    replies = [without_tools or reply("Hello."), *with_tools]
    metadata = vocabulary.vocabulary_metadata()
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    following = {}

    def add(spelling, kind):
        tokens.append(spelling)
        types.append(kind)
        return len(tokens) - 1

    def spell_out(text, end):
        """The first of new tokens that spell the text, and then lead to the token `end`."""
        data, chain, spelled = text.encode(), [], b""
        while data:
            sizes = range(min(_SHORTEST_TOKEN, len(data)), len(data) + 1)
            size = next((n for n in sizes if vocabulary._spell(data[:n]) not in tokens), None)
            if size is None:  # the end of the text is a token already, so it joins the one before
                data = spelled + data
                del chain[-1], tokens[-1], types[-1]
                size = len(data)
            spelled, data = data[:size], data[size:]
            chain.append(add(vocabulary._spell(spelled), vocabulary._TYPE_NORMAL))
        following.update(zip(chain, [*chain[1:], end], strict=True))
        return chain[0]

    end = vocabulary.control_token("<|im_end|>")
    for number, (reasoning, written) in enumerate(replies):
        answer = spell_out(written, end)
        following[add(f"<|quick{number}|>", vocabulary._TYPE_CONTROL)] = answer
        thought = spell_out(reasoning, answer)
        following[add(f"<|reply{number}|>", vocabulary._TYPE_CONTROL)] = thought

    random = llama.RandomWeights(0)
    weights = llama.llama_weights(random)
    weights = {name: array for name, array in weights.items() if not name.startswith("blk.1")}
    weights["blk.0.attn_output.weight"][:] = weights["blk.0.ffn_down.weight"][:] = 0
    weights["output_norm.weight"][:] = 1
    embeddings = np.sign(random.normal(len(tokens), llama.WIDTH))
    embeddings[: vocabulary.N_VOCAB] = embeddings[0]  # any other token leads to the end
    output = np.zeros_like(embeddings)
    for token, next_token in (following | {0: end}).items():
        output[next_token] += 4 * embeddings[token]
    weights |= {"token_embd.weight": embeddings, "output.weight": output}
    scores = embeddings[list(following)] @ output.T
    best, second = np.sort(scores)[:, :-3:-1].T
    assert (scores.argmax(axis=1) == list(following.values())).all() and min(best - second) > 20

    metadata["tokenizer.chat_template"] = _TEMPLATE.replace("LAST", str(len(with_tools) - 1))
    metadata["general.sampling.temp"] = 0.0  # for where a grammar takes it off its script
    shape = llama.llama_shape() | {"block_count": 1, "context_length": 2**17}
    return llama.write_model(path, "scripted", "llama", shape, weights, metadata)
