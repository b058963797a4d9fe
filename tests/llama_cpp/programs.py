"""Programs for llama-cpp-python, which `test_peer.py` runs on both packages.

Each takes the package and the paths of two models, and returns what it saw. As a script, this runs
them all on the real package, and prints the results as JSON.
"""

import contextvars
import ctypes
import functools
import itertools
import json
import pickle
import sys

import numpy as np

PROGRAMS = {}
STORY = "Once upon a time, there was"
QUESTION = [{"role": "user", "content": "Name a colour."}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": "Red."},
    {"role": "user", "content": "And another?"},
]


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@functools.lru_cache(maxsize=2)
def _loaded(package, path, **arguments):
    # llama-cpp-python's default is without flash attention, which rounds otherwise.
    return package.Llama(path, verbose=False, flash_attn=True, **arguments)


def load(package, path, **arguments):
    llm = _loaded(package, path, **arguments)
    llm.reset()
    return llm


def text(completion):
    return completion["choices"][0]["text"]


def failure(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]


def as_json(value):
    """Without the ids and times, which differ from call to call."""

    def stable(fields):
        if "created" in fields:
            fields.update(id=fields["id"].split("-")[0], created=type(fields["created"]).__name__)
        return fields

    return json.loads(json.dumps(value, default=lambda each: each.tolist()), object_hook=stable)


@program
def default_seeds(package, path, _):
    llm = package.Llama(path, verbose=False, flash_attn=True)
    answers = [llm(STORY), llm(STORY), llm(STORY, seed=5), llm(STORY)]
    llm.set_seed(9)
    return [*answers, llm(STORY), pickle.loads(pickle.dumps(llm))(STORY, seed=5)]


@program
def sampling_settings(package, path, _):
    llm = load(package, path)
    settings = [
        {"temperature": 0},
        {"temperature": -1},
        {"temperature": 1.5, "top_k": 0, "top_p": 1.0, "min_p": 0.1},
        {"top_k": -1, "typical_p": 0.5, "tfs_z": 0.5},
        {"mirostat_mode": 1},
        {"mirostat_mode": 2, "mirostat_tau": 3.0, "temperature": 0.3},
        {"logit_bias": {"253": -100.0, 354: 4.0}},
    ]
    return [text(llm(STORY, max_tokens=10, seed=3, **each)) for each in settings]


@program
def penalties(package, path, _):
    llm = load(package, path, last_n_tokens_size=8)
    settings = [{"repeat_penalty": 1.5}, {"frequency_penalty": 2.0}, {"presence_penalty": 6.0}]
    prompt = "cat dog cat dog cat dog cat"
    return [text(llm(prompt, max_tokens=20, temperature=0, **each)) for each in settings]


@program
def ways_to_end(package, path, _):
    llm = load(package, path)
    greedy = functools.partial(llm, temperature=0)
    turn = "<|im_start|>user\nWhat is 1 + 1?<|im_end|>\n<|im_start|>assistant\n"
    return [
        greedy("1, 2, 3,", stop="6"),
        greedy("1, 2, 3,", stop=[", 6", "9"], echo=True, model="mine"),
        greedy(turn, max_tokens=None),
        greedy(llm.tokenize(STORY.encode()), None, 3),
        greedy("a " * 505, max_tokens=-1)["usage"],
        failure(lambda: greedy("a " * 600)),
        failure(lambda: list(greedy("a " * 600, stream=True))),
        failure(lambda: llm.create_chat_completion([{"role": "user", "content": "a " * 600}])),
        failure(lambda: llm.embed("a")),
        failure(lambda: package.Llama("/no/such.gguf")),
    ]


@program
def streams(package, path, _):
    llm = load(package, path)
    return [
        list(llm(STORY, max_tokens=5, temperature=0, stream=True)),
        "".join(map(text, llm("1, 2, 3,", temperature=0, stop=", 6", stream=True))),
        list(llm.create_chat_completion(QUESTION, max_tokens=5, seed=1, stream=True)),
    ]


@program
def chats(package, path, _):
    llm = load(package, path)
    return [
        llm.create_chat_completion(each, seed=2, max_tokens=20) for each in (QUESTION, CONVERSATION)
    ]


@program
def a_named_tool(package, path, _):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    answer = load(package, path).create_chat_completion(
        [{"role": "user", "content": "Extract Jason is 25 years old"}],
        tools=[{"type": "function", "function": {"name": "UserDetail", "parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": "UserDetail"}},
        temperature=0,
    )
    [choice] = answer["choices"]
    [call] = choice["message"].pop("tool_calls")
    assert choice["message"].pop("function_call") == call["function"]
    return [choice, json.loads(call["function"]["arguments"]), answer["usage"]["prompt_tokens"]]


@program
def chat_formats(package, path, _):
    """The prompts, where llama-cpp-python drops nothing."""
    llm, prompts = package.Llama(path, verbose=False), {}
    whole = ["chatml", "llama-2", "llama-3", "openchat", "qwen", "zephyr"]
    for name in (*whole, "gemma", "mistral-instruct", "vicuna"):
        llm.chat_format = name
        for chat in (QUESTION, CONVERSATION[1:], *[CONVERSATION] * (name in whole)):
            llm.create_chat_completion(chat, max_tokens=1)
            prompts[f"{name} {len(chat)}"] = llm.input_ids[: llm.n_tokens].tolist()
    return prompts


@program
def own_formats(package, path, _):
    formats = package.llama_chat_format
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    jinja = formats.Jinja2ChatFormatter(template + "bot:", eos_token="\n", bos_token="<|im_start|>")

    def own(messages, **_):
        return formats.ChatFormatterResponse(f"Q: {messages[-1]['content']}\nA:", stop=".")

    llm, answers = package.Llama(path, verbose=False, flash_attn=True), []
    for llm.chat_handler in (
        jinja.to_chat_handler(),
        formats.chat_formatter_to_chat_completion_handler(own),
    ):
        answers.append(llm.create_chat_completion(QUESTION, temperature=0, max_tokens=8))
    return [*answers, jinja(messages=CONVERSATION).prompt]


@program
def logprobs(package, path, _):
    llm = load(package, path, logits_all=True)
    options = {"max_tokens": 3, "temperature": 0}
    return [
        llm(STORY, logprobs=2, **options),
        list(llm(STORY, logprobs=2, stream=True, **options)),
        # llama-cpp-python scores an echoed prompt rightly only if it begins with BOS.
        text(echoed := llm("<|im_start|>" + STORY, logprobs=1, echo=True, **options)),
        echoed["choices"][0]["logprobs"],
        llm.create_chat_completion(QUESTION, logprobs=True, top_logprobs=2, **options),
    ]


@program
def constraints(package, path, _):
    llm, seen = load(package, path), []

    def no_repeats(input_ids, scores):
        seen.append([input_ids.tolist(), str(input_ids.dtype), scores.shape, str(scores.dtype)])
        seen.append(llm.n_tokens)
        scores[input_ids] = -np.inf
        return scores

    grammar = package.LlamaGrammar.from_string('root ::= (" yes" | " no"){3} "."')
    criteria = package.StoppingCriteriaList([lambda input_ids, logits: len(input_ids) >= 10])
    processors = package.LogitsProcessorList([no_repeats])
    return [
        llm(STORY, grammar=grammar, seed=1),
        llm("a b a b a", logits_processor=processors, temperature=0, max_tokens=4),
        seen,
        llm(STORY, stopping_criteria=criteria, temperature=0),
        list(llm(STORY, stopping_criteria=criteria, temperature=0, stream=True)),
    ]


@program
def by_hand(package, path, _):
    # A new one, since after any completion llama-cpp-python's `sample` ignores its arguments.
    llm = package.Llama(path, logits_all=True, verbose=False, flash_attn=True)
    tokens = llm.tokenize(STORY.encode())
    llm.set_seed(4)
    llm.eval(tokens[:3])
    state = llm.save_state()
    llm.eval(tokens[3:])
    seen = [llm.sample(), llm.sample(temp=0), llm.n_tokens, list(llm.eval_tokens)]
    seen.append(llm.logits_to_logprobs(llm.scores[: llm.n_tokens])[:, tokens])
    llm.n_tokens = 2
    llm.eval(tokens[-1:])
    seen.append(llm.sample(temp=0))
    llm.load_state(pickle.loads(pickle.dumps(state)))
    llm.eval(tokens[3:5])
    return [*seen, llm.sample(), llm.input_ids[: llm.n_tokens]]


@program
def generate(package, path, _):
    llm = load(package, path)
    tokens = llm.tokenize(STORY.encode())
    llm.set_seed(4)
    seen = [list(itertools.islice(llm.generate(tokens, repeat_penalty=1.3), 12)), llm.n_tokens]
    generator = llm.generate(tokens[:2], temp=0, reset=False)
    seen += [next(generator), next(generator), llm.n_tokens]
    llm(STORY, max_tokens=3, temperature=0)
    return [*seen, llm.input_ids[: llm.n_tokens]]


@program
def tokens_and_accessors(package, path, minilm):
    seen = []
    for each, arguments in ((path, {"n_ctx": 300}), (minilm, {"embedding": True})):
        llm = package.Llama(each, verbose=False, **arguments)
        for add_bos, special in itertools.product([False, True], repeat=2):
            tokens = llm.tokenize("<|im_start|>[SEP] héllo 🙂".encode(), add_bos, special)
            seen += [tokens, *(repr(llm.detokenize(tokens, special=s)) for s in (False, True))]
        seen += [llm.tokenizer().encode("a b"), llm.tokenizer().decode([500, 1500])]
        names = ["n_ctx", "n_embd", "n_vocab", "token_bos", "token_eos", "token_nl", "pooling_type"]
        seen += [getattr(llm, name)() for name in names]
        seen += [llm.n_batch, llm.context_params.n_ctx, llm.chat_format, llm.metadata]
        seen += [llm._model.token_get_text(2), llm._model.n_ctx_train()]
    return seen


@program
def embeddings(package, path, minilm):
    llm = package.Llama(minilm, embedding=True, n_batch=16, verbose=False, flash_attn=True)
    seen = [
        llm.create_embedding(["A cat.", "word " * 30]),
        llm.embed("A cat.", normalize=True, return_count=True),
        failure(lambda: llm.embed("word " * 30, truncate=False)),
    ]
    for pooling in (package.LLAMA_POOLING_TYPE_UNSPECIFIED, package.LLAMA_POOLING_TYPE_MEAN):
        llm = load(package, path, embedding=True, pooling_type=pooling)
        seen.append(np.array(llm.embed("A cat.", normalize=True)) * 10)
    return seen


@program
def c_functions(package, path, _):
    llm = load(package, path)
    vocab, buffer = package.llama_model_get_vocab(llm.model), (ctypes.c_char * 8)()
    seen = [package.llama_vocab_n_tokens(vocab), package.llama_vocab_eos(vocab)]
    for token in (1, 500, 28120):
        size = package.llama_token_to_piece(vocab, token, buffer, 8, 0, True)
        seen += [size, repr(buffer[: max(size, 0)]), package.llama_token_get_attr(vocab, token)]
    seen += [repr(package.llama_vocab_get_text(vocab, 500)), package.llama_supports_mmap()]
    return [*seen, package.LLAMA_DEFAULT_SEED, package.GGML_TYPE_Q8_0, package.__version__]


@program
def corners(package, path, _):
    llm, greedy = load(package, path), {"temperature": 0}
    the = llm.tokenize(b" the")[0]
    biased = llm(STORY, **greedy, logit_bias={the: 8}, repeat_penalty=2)

    for _chunk in itertools.islice(llm(STORY, **greedy, stream=True), 3):
        pass
    left_early = llm.input_ids[: llm.n_tokens].tolist()

    lengths, in_step = [], []
    record = package.LogitsProcessorList([lambda ids, scores: lengths.append(len(ids)) or scores])
    for _chunk in llm(STORY, **greedy, max_tokens=5, stream=True, logits_processor=record):
        in_step.append(len(lengths))

    limit = contextvars.ContextVar("limit", default=100)
    limit.set(10)
    criteria = package.StoppingCriteriaList([lambda ids, _: len(ids) >= limit.get()])
    stopped = llm(STORY, **greedy, stopping_criteria=criteria)

    schema = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
    answer = llm.create_chat_completion(
        QUESTION, **greedy, response_format={"type": "json_object", "schema": schema}, stop="\n"
    )
    colour = json.loads(answer["choices"][0]["message"]["content"])
    cut = llm.tokenize("a😀".encode()[:-1])[0]
    return [text(biased), left_early, in_step, text(stopped), colour, cut]


if __name__ == "__main__":
    import llama_cpp

    results = {name: as_json(each(llama_cpp, *sys.argv[1:])) for name, each in PROGRAMS.items()}
    print(json.dumps(results))
