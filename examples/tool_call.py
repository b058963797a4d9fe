"""A model calls a Python function, and answers from its result: `python tool_call.py MODEL.gguf`.

SmolLM2-1.7B-Instruct is large enough. `make test-real` converts it, and runs this.
"""

import json
import sys

from pyllama import Model, Session

STOCK = {"bolts": 4172, "washers": 38}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "count_in_stock",
            "description": "Look up how many of an item the warehouse has in stock.",
            "parameters": {
                "type": "object",
                "properties": {"item": {"type": "string", "enum": list(STOCK)}},
                "required": ["item"],
                "additionalProperties": False,
            },
        },
    }
]


def count_in_stock(item):
    return {"item": item, "in_stock": STOCK[item]}


with Model(sys.argv[1]) as model, Session(model, n_ctx=1024) as session:
    messages = [{"role": "user", "content": "How many bolts do we have in stock?"}]
    for _ in range(4):  # a model can go on calling for ever
        reply = session.chat(messages, tools=TOOLS, max_tokens=100).result().message
        messages.append(reply)
        if not reply.get("tool_calls"):
            print(reply["content"])
            break
        for call in reply["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])  # they fit the schema
            result = json.dumps(count_in_stock(**arguments))
            print(f"{call['function']['name']}({arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    else:
        sys.exit("The model gave no answer.")
