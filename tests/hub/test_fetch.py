import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pyllama.errors import ModelLoadError
from pyllama.hub import fetch
from tests.components import require_module

huggingface_hub = require_module("huggingface_hub")

REPO = "someone/model"
PARTS = [f"q4/big-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def publish(hub, *names):
    hub.repos[REPO] = {name: f"this is {name}".encode() for name in names}


def test_the_only_model_is_fetched_and_nothing_else(hub):
    publish(hub, "README.md", "model.safetensors", "mmproj-f16.gguf", "modèle 1.gguf")
    assert fetch(REPO).read_text("utf-8") == "this is modèle 1.gguf"
    assert hub.downloads == ["modèle 1.gguf"]


def test_a_cached_model_needs_no_request_and_prints_nothing(hub, capfd):
    publish(hub, "model.gguf")
    path = fetch(REPO)
    assert capfd.readouterr().out == ""
    hub.requests.clear()
    assert fetch(REPO) == fetch(REPO, "model.gguf") == path
    assert hub.requests == []
    assert capfd.readouterr() == ("", "")


def test_a_damaged_download_is_refused_and_not_kept(hub):
    publish(hub, "model.gguf")
    hub.damaged["model.gguf"] = b"that is model.gguf"
    with pytest.raises(ModelLoadError, match=r"model\.gguf .* was damaged on the way"):
        fetch(REPO)
    hub.damaged.clear()
    assert fetch(REPO).read_text() == "this is model.gguf"


def test_a_check_that_was_interrupted_is_made_again(hub, monkeypatch):
    publish(hub, "a.gguf", "b.gguf")
    fetch(REPO, "a.gguf")
    hub.damaged["b.gguf"] = b"that is b.gguf"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hashlib.file_digest", lambda *_: signal.raise_signal(signal.SIGINT))
        fetch(REPO, "b.gguf")
    with pytest.raises(ModelLoadError, match="damaged on the way"):
        fetch(REPO, "b.gguf")


def test_several_models_are_listed_whatever_is_cached(hub):
    publish(hub, "a.gguf", "b.gguf", *PARTS)
    assert fetch(REPO, "b.gguf").read_text() == "this is b.gguf"
    with pytest.raises(ValueError, match="pass one as filename") as caught:
        fetch(REPO)
    assert str(caught.value).split("\n  ")[1:] == ["a.gguf", "b.gguf", PARTS[0]]
    assert hub.downloads == ["b.gguf"]


@pytest.mark.parametrize("filename", ["c.gguf", "README.md", "../a.gguf", ""])
def test_a_wrong_filename_gets_the_choices(hub, filename):
    publish(hub, "README.md", "a.gguf")
    with pytest.raises(FileNotFoundError, match=r"it has:\n  a\.gguf$"):
        fetch(REPO, filename)


@pytest.mark.parametrize("filename", [None, PARTS[0], PARTS[2]])
def test_all_parts_of_a_split_model_lie_beside_the_first(hub, filename):
    publish(hub, *PARTS)
    path = fetch(REPO, filename)
    assert path.as_posix().endswith(PARTS[0])
    assert [(path.parents[1] / part).read_text() for part in PARTS] == [
        f"this is {part}" for part in PARTS
    ]


def test_a_missing_part_is_found_before_any_download(hub):
    publish(hub, *PARTS[:2])
    with pytest.raises(FileNotFoundError, match=f"lacks '{PARTS[2]}'"):
        fetch(REPO)
    assert hub.downloads == []


def test_an_interrupted_fetch_goes_on_where_it_stopped(hub):
    publish(hub, *PARTS)
    hub.refusals[PARTS[1]] = (404, "EntryNotFound")
    with pytest.raises(ModelLoadError, match="could not be fetched"):
        fetch(REPO)
    hub.refusals.clear()
    fetch(REPO)
    assert hub.downloads == PARTS


def test_a_new_commit_adds_files_and_changes_none_that_was_fetched(hub):
    publish(hub, "a.gguf")
    old = fetch(REPO)
    hub.repos[REPO] = {"a.gguf": b"changed", "b.gguf": b"new"}
    assert fetch(REPO, "b.gguf").read_bytes() == b"new"
    assert fetch(REPO) == fetch(REPO, "a.gguf") == old


def test_a_cache_that_was_emptied_or_damaged_is_filled_again(hub, tmp_path):
    publish(hub, "a.gguf")
    fetch(REPO).resolve().unlink()
    assert fetch(REPO).read_text() == "this is a.gguf"
    (listing,) = tmp_path.rglob("files.json")
    listing.write_text("[")
    fetch(REPO)
    assert listing.read_text() == '["a.gguf"]'


def test_with_the_hub_down_another_programs_download_is_used(hub):
    publish(hub, "a.gguf", *PARTS)
    path = huggingface_hub.hf_hub_download(REPO, "a.gguf")
    huggingface_hub.hf_hub_download(REPO, PARTS[0])
    hub.stop()
    assert str(fetch(REPO, "a.gguf")) == path
    with pytest.raises(
        ModelLoadError, match=f"not cached, and could not be fetched from {hub.url}"
    ):
        fetch(REPO, PARTS[0])


def test_with_the_hub_down_a_download_from_an_earlier_commit_of_main_is_used(hub):
    publish(hub, "a.gguf")
    earlier = huggingface_hub.hf_hub_download(REPO, "a.gguf")
    publish(hub, "a.gguf", "b.gguf")
    later = huggingface_hub.hf_hub_download(REPO, "b.gguf")
    hub.stop()
    assert [str(fetch(REPO, name)) for name in ("a.gguf", "b.gguf")] == [earlier, later]


@pytest.mark.parametrize("ref", ["main", "v2"])
def test_a_ref_to_a_commit_with_no_downloads_hides_no_download(hub, ref):
    publish(hub, "a.gguf")
    path = Path(huggingface_hub.hf_hub_download(REPO, "a.gguf"))
    (path.parents[2] / "refs" / ref).write_text("b" * 40)
    hub.stop()
    assert fetch(REPO) == path


def test_offline_mode_makes_no_request(hub, monkeypatch):
    publish(hub, "a.gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match="HF_HUB_OFFLINE"):
        fetch(REPO)
    assert hub.requests == []


def test_other_weights_are_refused_before_any_download(hub):
    publish(hub, "config.json", "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"llama\.cpp's convert_hf_to_gguf\.py"):
        fetch(REPO)
    assert hub.downloads == []


def test_an_unknown_repository(hub):
    with pytest.raises(ModelLoadError, match=f"has no repository '{REPO}'"):
        fetch(REPO)


def test_a_gated_repository(hub):
    publish(hub, "a.gguf")
    hub.refusals["a.gguf"] = (403, "GatedRepo")
    with pytest.raises(ModelLoadError, match="gated: accept its terms"):
        fetch(REPO)


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    publish(hub, "a.gguf")
    (tmp_path / "assets").write_text("a file is in the way")
    with pytest.raises(ModelLoadError, match="Set HF_HOME"):
        fetch(REPO)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        *[([name], ValueError, "owner/name") for name in ("", "..", "a/../b", "/a", "a--b", "a\0")],
        ([None], TypeError, "repo"),
        ([REPO, 3], TypeError, "filename"),
        ([REPO, None, "q4_k_m"], ValueError, "'q8_0' or 'f16'"),
    ],
)
def test_a_bad_argument_is_refused_before_any_request(hub, arguments, error, words):
    with pytest.raises(error, match=words):
        fetch(*arguments)
    assert hub.requests == []


def test_importing_needs_no_package_and_fetching_names_the_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["gguf", "numpy", "filelock", "huggingface_hub"]))
import pyllama.hub
pyllama.hub.fetch("a/b")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith('pip install ".[hub]"\n')


def test_a_vision_model_comes_with_its_projector(hub, vision_paths):
    from pyllama import Model

    model, projector = (path.read_bytes() for path in vision_paths["idefics3"])
    hub.repos[REPO] = {"a.gguf": model, "mmproj-BF16.gguf": b"?", "mmproj-F16.gguf": projector}
    assert not Model.from_hub(REPO, mmproj=False).has_vision
    assert Model.from_hub(REPO).has_vision
    assert hub.downloads == ["a.gguf", "mmproj-F16.gguf"]
    with pytest.raises(FileNotFoundError, match="it has mmproj-BF16"):
        Model.from_hub(REPO, mmproj="other.gguf")


def test_a_model_that_cannot_be_loaded_is_not_blamed_on_its_projector(hub, recwarn):
    from pyllama import Model

    publish(hub, "a.gguf", "mmproj-F16.gguf")
    with pytest.raises(ModelLoadError, match=r"a\.gguf: it is not a GGUF file"):
        Model.from_hub(REPO)
    assert not [each for each in recwarn if "projector" in str(each.message)]
