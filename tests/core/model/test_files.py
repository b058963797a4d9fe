"""A fingerprint is of the bytes that were loaded, whatever happens to their file or its name."""

import contextlib
import os
import shutil

import gguf
import pytest
import xxhash

import pyllama
from pyllama import Adapter, Model, ModelLoadError
from pyllama.core.model import gguf_file
from tests.core.support import assert_close, context, fresh, noise
from tests.models import write_lora, write_model, write_split

TEXT = noise(20)


@pytest.fixture
def swapping(monkeypatch):
    """Has other files stand under some names from when they are opened until they are read."""

    def swap(module, others):
        @contextlib.contextmanager
        def opened_then_swapped(path):
            with gguf_file.open_gguf(path) as file:
                for name, other in others.items():
                    name.rename(name.with_suffix(".aside"))
                    other.rename(name)
                yield file

        monkeypatch.setattr(f"pyllama.core.model.{module}.open_gguf", opened_then_swapped)

    if not gguf_file.OPEN_FILES.exists():
        pytest.skip("without /proc, a rename during a load is refused")
    return swap


@pytest.mark.parametrize("split", [False, True])
def test_a_model_is_the_file_that_was_opened(tmp_path, swapping, split):
    ours, theirs = ([write_model(tmp_path / f"{seed}.gguf", seed=seed)] for seed in (1, 2))
    if split:
        ours, theirs = write_split(*ours), write_split(*theirs)
    expected = Model(ours[0])
    swapping("model", dict(zip(ours, theirs, strict=True)))
    model = Model(ours[0])
    assert context(model).fingerprint == context(expected).fingerprint
    assert_close(fresh(model, TEXT), fresh(expected, TEXT))


def test_an_adapter_is_the_file_that_was_opened(plain, tmp_path, swapping):
    ours, theirs = (write_lora(tmp_path / f"{seed}.gguf", plain.path, seed) for seed in (1, 2))
    expected = {"adapters": [Adapter(plain, ours)]}
    swapping("adapter", {ours: theirs})
    loaded = {"adapters": [Adapter(plain, ours)]}
    assert context(plain, **loaded).fingerprint == context(plain, **expected).fingerprint
    assert_close(fresh(plain, TEXT, **loaded), fresh(plain, TEXT, **expected))


def test_the_source_of_quantize_is_the_file_that_was_opened(tmp_path, swapping):
    ours, theirs = (write_model(tmp_path / f"{seed}.gguf", seed=seed) for seed in (1, 2))
    expected = pyllama.quantize(ours, tmp_path / "q.gguf", "q8_0", n_threads=1).read_bytes()
    swapping("quantize", {ours: theirs})
    assert pyllama.quantize(ours, tmp_path / "q.gguf", "q8_0", n_threads=1).read_bytes() == expected


def test_without_proc_a_rename_is_refused(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "OPEN_FILES", tmp_path / "absent")
    path = shutil.copy(plain.path, tmp_path / "model.gguf")
    with pytest.raises(ModelLoadError, match="changed while"):
        Model(path, progress=lambda _: write_model(tmp_path / "new.gguf", seed=1).replace(path))
    assert context(Model(path)).fingerprint != context(plain).fingerprint


def test_a_write_during_the_load_is_refused(plain, tmp_path):
    path = shutil.copy(plain.path, tmp_path / "model.gguf")
    os.utime(path, (0, 0))

    def write(_):
        gguf.GGUFReader(path, "r+").tensors[0].data[0] = 1
        os.utime(path)

    with pytest.raises(ModelLoadError, match=r"model\.gguf changed while"):
        Model(path, progress=write)


def test_a_later_touch_or_write_leaves_the_fingerprint(plain, tmp_path):
    path = shutil.copy(plain.path, tmp_path / "model.gguf")
    data = path.read_bytes()
    touched, overwritten = Model(path), Model(path, use_mmap=False)
    expected = xxhash.xxh3_128(xxhash.xxh3_128_digest(data + len(data).to_bytes(8, "little")))
    os.utime(path, (0, 0))
    assert context(touched).fingerprint == expected.hexdigest()
    write_model(path, seed=1)
    assert context(overwritten).fingerprint == expected.hexdigest()


def test_an_error_names_the_callers_path(plain, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(plain.path.read_bytes()[:500])
    with pytest.raises(ModelLoadError, match=r"cut\.gguf") as caught:
        Model(path)
    assert "/proc" not in str(caught.value)
