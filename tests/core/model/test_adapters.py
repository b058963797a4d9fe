import pytest

from pyllama import Adapter, Model, ModelLoadError, StateError
from tests.core.support import assert_close, assert_continues, context, fresh, gap, holding, noise
from tests.models import write_lora

TEXT = noise(20)


@pytest.fixture
def adapter(plain, tmp_path):
    return Adapter(plain, write_lora(tmp_path / "lora.gguf", plain.path))


@pytest.mark.parametrize("scale", [1, -0.5])
@pytest.mark.parametrize("kind", ["plain", "sliding", "hybrid"])
def test_an_adapter_equals_the_merged_weights(tiny_of, tmp_path, kind, scale):
    model, merged = tiny_of(kind), tmp_path / "merged.gguf"
    path = write_lora(tmp_path / "lora.gguf", model.path, merged_path=merged, scale=scale)
    adapted = fresh(model, TEXT, adapters={Adapter(model, path): scale})
    assert_close(adapted, fresh(Model(merged), TEXT))
    assert gap(adapted, fresh(model, TEXT)) > 0.1


def test_a_state_belongs_to_its_adapters_and_their_scales(plain, adapter):
    state = holding(plain, TEXT, adapters=[adapter]).memory.save()
    for others in ([], {adapter: 0.5}):
        with pytest.raises(StateError, match="other adapters"):
            context(plain, adapters=others).memory.restore(state)
    ctx = context(plain, adapters={adapter: 1})
    ctx.memory.restore(state)
    assert_continues(ctx, TEXT, adapters=[adapter])


def test_refusals(plain, adapter, tiny_of, tmp_path):
    ctx = holding(plain, TEXT)
    with pytest.raises(ValueError, match="twice"):
        ctx.set_adapters([adapter, adapter.share()])
    with pytest.raises(ValueError, match="scale"):
        ctx.set_adapters({adapter: float("nan")})
    with pytest.raises(TypeError, match="list of Adapter"):
        ctx.set_adapters(adapter)
    with pytest.raises(ModelLoadError, match="adapter"):
        Adapter(plain, plain.path)
    with pytest.raises(ModelLoadError, match="arch"):
        Adapter(tiny_of("recurrent"), tmp_path / "lora.gguf")
    with pytest.raises(ValueError, match="vocab_only"):
        Adapter(tiny_of(vocab_only=True), tmp_path / "lora.gguf")
    assert_continues(ctx, TEXT)
