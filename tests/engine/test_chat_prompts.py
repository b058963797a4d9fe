from pyllama import Engine
from tests.chatting import user

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}>"


def test_a_request_may_bring_its_own_template_and_shows_its_prompt(tiny_of):
    model, messages = tiny_of(), [user("a")]
    with Engine(model, n_threads=1) as engine:
        own, usual = (engine.chat(messages, max_tokens=1, template=t) for t in (TEMPLATE, None))
        assert model.detokenize(own.prompt) == "[a]>"
        assert usual.prompt == model.chat_prompt(messages) != own.prompt
