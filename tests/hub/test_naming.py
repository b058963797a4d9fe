"""Types, patterns and revisions, and the record that other programs read."""

import hashlib
import shutil

import pytest

from pyllama.errors import ModelLoadError
from pyllama.hub import fetch
from pyllama.hub.source import locate_model
from tests.hub.stand_in import commit_of
from tests.hub.test_fetch import REPO, huggingface_hub, publish

TYPES = ["m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_K.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.gguf"]
SPLIT = [f"BF16/m-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]
COMPANIONS = ["imatrix_unsloth.gguf", "m.imatrix.gguf", "mtp-m-Q4_K_M.gguf", "eagle3-m-f16.gguf"]


@pytest.mark.parametrize(
    ("suffix", "pattern", "expected"),
    [
        (":Q4_K_M", None, TYPES[0]),
        (":q4_k", None, TYPES[1]),
        (":Q4_K_XL", None, TYPES[3]),
        (":UD-Q4_K_XL", None, TYPES[3]),
        (":F16", None, TYPES[4]),
        (":BF16", None, SPLIT[0]),
        ("", "*q4_k_m.gguf", TYPES[0]),
        ("", "*BF16.gguf", SPLIT[0]),
        ("", "BF16/*", SPLIT[0]),
        ("", COMPANIONS[2], COMPANIONS[2]),
    ],
)
def test_a_type_or_a_pattern_picks_the_file(hub, suffix, pattern, expected):
    publish(hub, *TYPES, *SPLIT, *COMPANIONS, "mmproj-F16.gguf")
    assert locate_model(REPO + suffix, pattern).read_text() == f"this is {expected}"


def test_a_choice_of_several_or_none_lists_the_files(hub):
    publish(hub, *TYPES)
    with pytest.raises(ValueError, match="several") as caught:
        fetch(REPO, "*Q4_K.gguf")
    assert str(caught.value).split("\n  ")[1:] == [TYPES[2], TYPES[1]]
    with pytest.raises(FileNotFoundError, match="of the type Q4; it has:"):
        fetch(f"{REPO}:Q4")
    with pytest.raises(ValueError, match="give one of them"):
        fetch(f"{REPO}:F16", TYPES[0])
    assert hub.downloads == []


@pytest.mark.parametrize("files", [["m.gguf", *COMPANIONS], ["m-Q4-imatrix.gguf", COMPANIONS[0]]])
def test_importance_matrices_and_draft_heads_are_no_models(hub, files):
    publish(hub, *files)
    assert fetch(REPO).name == files[0]


def test_a_pattern_finds_a_model_that_is_named_like_a_companion(hub):
    publish(hub, "m-Q4_K_M.gguf", "m-imatrix-Q5_K_M.gguf")
    assert fetch(REPO, "*Q5_K_M.gguf").name == "m-imatrix-Q5_K_M.gguf"


@pytest.mark.parametrize("name", ["v1.0", "refs/pr/3", None])
def test_a_revision_and_main_are_never_taken_for_each_other(hub, tmp_path, name):
    publish(hub, "a.gguf")
    old = hub.revisions[name or "unnamed"] = {"a.gguf": b"old"}
    revision = name or commit_of(old)
    assert fetch(REPO, revision=revision).read_text() == "old"
    hub.repos, published = {}, hub.repos
    with pytest.raises(ModelLoadError):
        fetch(REPO)
    hub.repos = published
    assert fetch(REPO).read_text() == "this is a.gguf"
    hub.stop()
    assert fetch(REPO, revision=revision).read_text() == "old"
    shutil.rmtree(tmp_path / "assets")  # as if another program had downloaded both
    assert fetch(REPO, revision=revision).read_text() == "old"


def test_a_commit_hash_may_be_sha256(hub, tmp_path, monkeypatch):
    commit = hashlib.sha256(b"a commit").hexdigest()
    monkeypatch.setattr("tests.hub.stand_in.commit_of", lambda files: commit)
    publish(hub, "a.gguf")
    path = fetch(REPO)
    assert (path.parent.name, path.read_text()) == (commit, "this is a.gguf")
    assert fetch(REPO, revision=commit) == path
    hub.requests.clear()
    assert (fetch(REPO), fetch(REPO, revision=commit), hub.requests) == (path, path, [])
    hub.stop()
    shutil.rmtree(tmp_path / "assets")  # as if another program had downloaded it
    assert fetch(REPO) == fetch(REPO, revision=commit) == path


@pytest.mark.parametrize("commit", ["../" + "0" * 40, "main", ""])
def test_a_commit_that_is_no_hash_is_refused(hub, monkeypatch, commit):
    monkeypatch.setattr("tests.hub.stand_in.commit_of", lambda files: commit)
    publish(hub, "a.gguf")
    with pytest.raises(ModelLoadError, match="no valid commit"):
        fetch(REPO)


def test_a_wrong_revision(hub):
    publish(hub, "a.gguf")
    with pytest.raises(ModelLoadError, match="no such branch, tag or commit"):
        fetch(REPO, revision="absent")
    for path in ("", "../main", "/main", "a/../../b"):
        with pytest.raises(ValueError, match="a branch, a tag or a commit"):
            fetch(REPO, revision=path)


def test_other_programs_find_the_download_and_do_not_prune_it(hub, tmp_path):
    def check(path):
        (repo,) = huggingface_hub.scan_cache_dir(tmp_path / "hub").repos
        assert [each.refs for each in repo.revisions] == [{"main"}]
        assert huggingface_hub.hf_hub_download(REPO, "a.gguf", local_files_only=True) == str(path)

    publish(hub, "a.gguf")
    check(fetch(REPO))
    shutil.rmtree(next(tmp_path.glob("hub/*/refs")))  # as version 0.1.0 left it
    hub.stop()
    check(fetch(REPO))
