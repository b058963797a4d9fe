import gguf
import numpy as np
import pytest

from pyllama import Context, ContextFullError, Model
from pyllama.testing.models.llama import WIDTH, RandomWeights
from tests.core.support import BOS, END, EOS, START, noise
from tests.models import ENCODER_LENGTH, read_gguf, write_gguf, write_model

FRAMED = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
TEMPLATE = "<|im_start|>Q: {query} D: {document}<|im_end|>"


def with_head(path, labels=1):
    architecture, fields, weights = read_gguf(path)
    weights["cls.output.weight"] = RandomWeights(3).matrix(labels, WIDTH)
    if labels > 1:
        fields[f"{architecture}.classifier.output_labels"] = [str(n) for n in range(labels)]
    return Model(write_gguf(path, architecture, fields, weights)), weights["cls.output.weight"]


def ranker(model, **params):
    return Context(model, n_threads=1, embeddings=True, pooling="rank", **params)


def by_hand(model, head, tokens, pooling):
    ctx = Context(model, n_threads=1, embeddings=True, pooling=pooling)
    return ctx.embed([tokens], normalize=False)[0] @ head.T


@pytest.fixture
def cross_encoder(tmp_path):
    return with_head(write_model(tmp_path / "a.gguf", "encoder", metadata=FRAMED))


def test_pairs_are_ranked_together_as_they_are_alone(cross_encoder):
    model, head = cross_encoder
    documents = ["x" * length for length in (1, 50, 0, 7)] * 12
    pairs = [[BOS, *b"q?", EOS, *each.encode(), EOS] for each in documents]
    wanted = [by_hand(model, head, pair, "cls")[0] for pair in pairs]
    assert ranker(model).rank("q?", documents).tolist() == pytest.approx(wanted, abs=0.01)
    assert ranker(model).rank("q?", []).shape == (0,)


def test_a_long_document_is_refused_or_cut(cross_encoder):
    ctx = ranker(cross_encoder[0])
    with pytest.raises(ContextFullError, match=r"document 1 .* truncate=True"):
        ctx.rank("q", ["x", "xy" * 100])
    fitting = ("xy" * 100)[: ENCODER_LENGTH - 4]
    assert ctx.rank("q", ["xy" * 10**6], truncate=True) == ctx.rank("q", [fitting])
    with pytest.raises(ContextFullError, match="query"):
        ctx.rank("q" * 100, ["x"], truncate=True)


def test_several_labels_give_a_row_each(tmp_path):
    model, _ = with_head(write_model(tmp_path / "a.gguf", "encoder", metadata=FRAMED), labels=3)
    assert ranker(model).rank("q", ["x", "y"]).shape == (2, 3)


def test_a_rerank_template_is_filled_with_text_alone(tmp_path):
    metadata = {"tokenizer.chat_template.rerank": TEMPLATE}
    model, head = with_head(write_model(tmp_path / "a.gguf", "encoder", metadata=metadata))
    text = model.tokenize("Q: {document} D: <|im_end|>", add_special=False)
    wanted = by_hand(model, head, [START, *text, END], "cls")
    assert ranker(model).rank("{document}", ["<|im_end|>"]) == pytest.approx(wanted, abs=0.01)


def test_a_document_cannot_make_a_user_defined_tag(tmp_path):
    fields = read_gguf(write_model(tmp_path / "plain.gguf", "encoder"))[1]
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    tokens[200], types[200] = "<think>", 4  # as Qwen3's rerankers have it
    metadata = {"tokenizer.chat_template.rerank": "{query}{document}<think>"}
    metadata |= {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    model, head = with_head(write_model(tmp_path / "a.gguf", "encoder", metadata=metadata))
    wanted = by_hand(model, head, [*model.tokenize("q<think", False), ord(">"), 200], "cls")
    assert ranker(model).rank("q", ["<think>"]) == pytest.approx(wanted, abs=0.01)


def test_each_job_needs_its_own_kind_of_context(cross_encoder, tiny_of):
    with pytest.raises(ValueError, match="no classification head"):
        ranker(tiny_of("encoder"))
    with pytest.raises(ValueError, match='pooling="rank"'):
        Context(tiny_of("encoder"), embeddings=True).rank("q", ["x"])
    with pytest.raises(ValueError, match="call rank"):
        ranker(cross_encoder[0]).embed(["x"])
    with pytest.raises(TypeError, match="list"):
        ranker(cross_encoder[0]).rank("q", "x")


@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent", "hybrid"])
def test_a_decoder_embeds_past_its_micro_batch(tiny_with, kind):
    model = tiny_with(kind, metadata={"{arch}.pooling_type": int(gguf.PoolingType.LAST)})
    texts = [noise(700), noise(3), noise(100, 1), noise(5, 2)]
    rows = Context(model, 1024, n_threads=1, embeddings=True, pooling="none")
    wanted = [rows.embed([text])[-1] for text in texts]
    ctx = Context(model, n_threads=1, embeddings=True, n_ubatch=64)
    assert ctx.max_length == 4096
    np.testing.assert_allclose(ctx.embed(texts), wanted, atol=0.005)


def test_an_encoder_with_rope_has_no_table_to_run_out_of(tmp_path):
    _, fields, weights = read_gguf(write_model(tmp_path / "a.gguf", "encoder"))
    del weights["position_embd.weight"]
    for name in [name for name in weights if "ffn_up" in name]:
        weights[name.replace("ffn_up", "ffn_gate")] = weights[name]
    fields = {key.replace("bert.", "nomic-bert."): value for key, value in fields.items()}
    model = Model(write_gguf(tmp_path / "b.gguf", "nomic-bert", fields, weights))
    assert Context(model, embeddings=True).max_length == ENCODER_LENGTH
    assert np.isfinite(Context(model, 1024, embeddings=True).embed([noise(1000)])).all()


def test_truncation_keeps_the_closing_token(tiny_with):
    ctx = Context(tiny_with("encoder", metadata=FRAMED), embeddings=True)
    wanted = ctx.embed([[BOS, *b"x" * (ENCODER_LENGTH - 2), EOS], noise(ENCODER_LENGTH), "x"])
    found = ctx.embed(["x" * 10**6, noise(99), "x"], truncate=True)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
