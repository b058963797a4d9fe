import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import outlines
from llama_cpp import Llama
from outlines.inputs import Chat
from outlines.types import CFG, Regex

from tests.integrations.programs import EXTRACT, QUESTION, STARTS, Person, here_only, streamed

_GREEDY = {"temperature": 0, "max_tokens": 48}
_CITIES = Literal["Rome", "Paris", "Oslo"]
_SUMS = CFG('start: NUMBER ("+" NUMBER)~1..2\nNUMBER: /[0-9]{1,2}/')


def _model(models, **options):
    return outlines.from_llamacpp(Llama(models.chat), **options)


def on_defaults(models):
    assert _model(models)(QUESTION, _CITIES) in _CITIES.__args__


def text(models):
    chat = Chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}])
    plain = _model(models, chat_mode=False)
    return plain(chat, temperature=0, max_tokens=8), plain(STARTS[0], temperature=0, max_tokens=8)


def json(models):
    answer = _model(models)(EXTRACT, Person, **_GREEDY)
    Person.model_validate_json(answer)
    return answer


def json_with_llguidance(models):
    answer = _model(models)(EXTRACT, Person, backend="llguidance", **_GREEDY)
    Person.model_validate_json(answer)
    return answer


def regex(models):
    pattern = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
    answer = _model(models)("When did the First World War end?", Regex(pattern), **_GREEDY)
    assert re.fullmatch(pattern, answer), answer
    return answer


def choice_twice_from_one_generator(models):
    choose = outlines.Generator(_model(models), _CITIES)
    return [choose(f"The capital of {land} is", **_GREEDY) for land in ("France", "Norway")]


def grammar(models):
    answer = _model(models)("Write a sum of two numbers.", _SUMS, **_GREEDY)
    assert re.fullmatch(r"\d+(\+\d+)+", answer), answer
    return answer


def streaming(models):
    model = _model(models)
    answer = streamed(model.stream(EXTRACT, Person, **_GREEDY))
    Person.model_validate_json(answer)
    return answer, streamed(model.stream(QUESTION, temperature=0, max_tokens=8))


@here_only
def on_threads(models):
    def ask(age):
        answer = model(f"Extract the person: Jason is {age} years old.", Person, **_GREEDY)
        return Person.model_validate_json(answer).age

    model, ages = _model(models), [21, 34, 47, 58]
    with ThreadPoolExecutor(len(ages)) as pool:
        assert list(pool.map(ask, ages)) == ages
