"""Release 2 of Haystack's integration, which is the last with a generator for plain prompts."""

import importlib
import sys

from tests.integrations.programs import STARTS

sys.path.insert(0, f"{sys.prefix}/haystack-2")
_integration = importlib.import_module("haystack_integrations.components.generators.llama_cpp")


def generator(models):
    generator = _integration.LlamaCppGenerator(model=models.chat)
    generator.warm_up()
    assert generator.run(STARTS[0])["replies"][0]
    answer = generator.run(STARTS[0], generation_kwargs={"temperature": 0, "max_tokens": 8})
    return answer["replies"], answer["meta"][0]["usage"]
