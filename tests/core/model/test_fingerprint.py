"""Files past 512 MiB, of which earlier releases hashed only samples."""

import os
import shutil

import numpy as np
import pytest
import xxhash

from pyllama import Model, ModelLoadError, StateError
from pyllama.core.model.gguf_file import open_gguf
from tests.core.support import context, holding, noise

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
