"""Files past 512 MiB, of which earlier releases hashed only samples."""

import contextlib
import os
import shutil

import numpy as np
import pytest
import xxhash

from pyllama import Adapter, Image, Model, ModelLoadError, Session, State, StateError
from pyllama.core.model.fingerprint import Fingerprint
from pyllama.core.model.gguf_file import GgufFile, open_gguf
from tests.core.support import assert_close, assert_continues, context, holding, noise
from tests.models import write_lora
from tests.pictures import picture

MIB = 1 << 20
LARGE = 513 * MIB + 77
TEXT = noise(20)
BETWEEN_SAMPLES = 32 * MIB + 100


def padded(source, target, size=LARGE):
    """llama.cpp passes over what follows the last tensor, and the zeros take no room on disk."""
    os.truncate(shutil.copy(source, target), size)
    return target


def fine_tuned(source, target):
    with padded(source, target).open("r+b") as file:
        file.seek(BETWEEN_SAMPLES)
        file.write(b"changed")
    return target


def sampled_hash(path):
    """As earlier releases computed it."""
    size, head, digest = path.stat().st_size, 32 * MIB, xxhash.xxh3_128()
    with path.open("rb") as file:
        digest.update(file.read(head))
        for index in range(1, 8193):
            file.seek(head + (size - head - 4096) * index // 8192)
            digest.update(file.read(4096))
    digest.update(size.to_bytes(8, "little"))
    return digest.digest()


def fingerprint_of(path):
    with open_gguf(path) as file:
        return file.fingerprint()


@contextlib.contextmanager
def as_earlier_releases():
    """Every file that is loaded in this block must be a large one."""

    def fingerprint(file):
        return Fingerprint(*[sampled_hash(file.path)] * 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GgufFile, "fingerprint", fingerprint)
        yield


def test_a_fine_tune_that_the_samples_miss_refuses_the_state(plain, tmp_path):
    base = padded(plain.path, tmp_path / "base.gguf")
    tuned = fine_tuned(plain.path, tmp_path / "tuned.gguf")
    assert sampled_hash(base) == sampled_hash(tuned)
    state = holding(Model(base), TEXT).memory.save()
    with pytest.raises(StateError, match="another model"):
        context(Model(tuned)).memory.restore(state)
    again = context(Model(base))
    again.memory.restore(state)
    assert again.memory.cached() == len(TEXT)


def test_a_load_that_fails_stops_the_hash(plain, tmp_path):
    path = padded(plain.path, tmp_path / "model.gguf", 1 << 33)
    with pytest.raises(ModelLoadError), open_gguf(path) as file:
        file.start_fingerprint()
        raise ModelLoadError
    # The next file that is opened gets the same descriptor.
    with path.open("rb"), pytest.raises(OSError, match=r"closed|Bad file descriptor"):
        file.fingerprint()


def test_the_sampled_hash_is_that_of_earlier_releases(plain, tmp_path):
    path = padded(plain.path, tmp_path / "model.gguf")
    with path.open("r+b") as file:
        for start in [*range(8 * MIB, LARGE, 8 * MIB), LARGE - 2**16]:  # where reads meet
            file.seek(start - 2**16)
            file.write(np.random.RandomState(start).bytes(2**17))
    assert fingerprint_of(path).sampled == sampled_hash(path)


def test_a_file_of_512_mib_keeps_its_fingerprint(plain, tmp_path):
    path, digest = padded(plain.path, tmp_path / "model.gguf", 512 * MIB), xxhash.xxh3_128()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(MIB), b""):
            digest.update(block)
    digest.update((512 * MIB).to_bytes(8, "little"))
    assert fingerprint_of(path) == (digest.digest(), digest.digest())


def test_an_old_state_opens_and_is_replayed(plain, tmp_path):
    path = padded(plain.path, tmp_path / "model.gguf")
    lora = padded(write_lora(tmp_path / "small.gguf", plain.path), tmp_path / "lora.gguf")

    def load():
        model = Model(path, kv_overrides={"llama.rope.freq_base": 5000.0})
        return model, {Adapter(model, lora): 0.5}

    with as_earlier_releases():
        model, adapters = load()
    old = holding(model, TEXT, adapters=adapters).memory.save()
    model, adapters = load()
    with pytest.raises(StateError, match="other adapters"):
        context(model).memory.restore(old)
    ctx = context(model, adapters=adapters)
    ctx.memory.restore(old)
    assert ctx.memory.cached() == 0
    assert_continues(ctx, TEXT, adapters=adapters)
    ctx.memory.restore(ctx.memory.save())
    assert ctx.memory.cached() == len(TEXT) + 1


def test_an_old_state_with_a_picture_opens(vision_paths, tmp_path):
    pair = next(iter(vision_paths.values()))
    path, projector = (padded(each, tmp_path / each.name) for each in pair)
    with as_earlier_releases():
        before = Session(Model(path, mmproj=projector), n_threads=1)
    before.advance([Image(picture(0)), "Hello"])
    after = Session(Model(path, mmproj=projector), n_threads=1)
    after.restore(State.from_bytes(before.save().to_bytes()))
    assert after.save().tokens == before.save().tokens
    assert_close(after.save().logits, before.save().logits)


def test_an_old_state_of_an_encoder_decoder_model_opens(tiny_paths, tmp_path):
    path = padded(tiny_paths["t5"], tmp_path / "t5.gguf")
    with as_earlier_releases():
        before = Session(Model(path), n_threads=1)
    before.advance("Hello")
    after = Session(Model(path), n_threads=1)
    after.restore(before.save())
    assert after.save().tokens == before.save().tokens
