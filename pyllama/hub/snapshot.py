"""One commit of a repository: its file names, and its files in huggingface_hub's cache."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from pyllama.errors import ModelLoadError
from pyllama.hub.atomic import create_once

MAIN = "main"
_COMMIT = re.compile("[0-9a-f]{40}")
_LISTING_TIMEOUT = 10.0


class NotCachedError(Exception):
    """A file is needed that only the network could give."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    revision: str
    """What was asked for, which named this commit."""
    commit: str
    files: list[str]
    online: bool
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each large file, as the hub lists it."""

    @property
    def assets(self) -> Path:
        """The folder for what we derive from this commit."""
        return _assets(self.repo) / self.commit

    def path(self, filename: str) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(self.repo, filename, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)
        if not self.online:
            raise NotCachedError(filename)
        with _hub_errors(self.repo):
            path = Path(huggingface_hub.hf_hub_download(self.repo, filename, revision=self.commit))
        if filename in self.hashes:
            self._check_download(path, self.hashes[filename])
        return path

    def _check_download(self, path: Path, expected: str) -> None:
        """huggingface_hub checks only the size, and damaged weights give wrong answers silently."""
        try:
            with path.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != expected:
                path.resolve().unlink()
                raise ModelLoadError(
                    f"{path.name} of {self.repo!r} was damaged on the way: its SHA-256 is {found}, "
                    f"and the hub lists {expected}. It has been deleted; try again"
                )
        except BaseException:
            # Without its link the file is not taken for cached, so it is checked again next time.
            path.unlink(missing_ok=True)
            raise


def current_snapshot(repo: str, revision: str) -> Snapshot:
    """Ask the hub what the revision is now."""
    named = None if revision == MAIN else revision
    with _hub_errors(repo):
        info = huggingface_hub.HfApi().model_info(
            repo, revision=named, files_metadata=True, timeout=_LISTING_TIMEOUT
        )
    if info.sha is None or not _COMMIT.fullmatch(info.sha):
        raise ModelLoadError(f"{constants.ENDPOINT} named no valid commit for {repo!r}")
    files = [file.rfilename for file in info.siblings or ()]
    hashes = {file.rfilename: file.lfs.sha256 for file in info.siblings or () if file.lfs}
    return Snapshot(repo, revision, info.sha, files, online=True, hashes=hashes)


def remember(snapshot: Snapshot) -> None:
    """Keep the file names, since the cache alone cannot tell one model from one of several."""
    listing = json.dumps(snapshot.files)
    create_once(snapshot.assets / _listing(snapshot.revision), lambda p: p.write_text(listing))


def record_ref(snapshot: Snapshot) -> None:
    """Without it, other programs cannot find the files offline, and `hf cache prune` deletes them.

    huggingface_hub writes it only for a download by name, which could meet a newer commit.
    """
    cache = _cache(snapshot.repo)
    ref, downloads = cache / "refs" / snapshot.revision, cache / "snapshots" / snapshot.commit
    is_news = snapshot.online or not ref.exists()
    if is_news and downloads.is_dir() and snapshot.revision != snapshot.commit:
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(snapshot.commit)


def remembered_snapshots(repo: str, revision: str) -> Iterator[Snapshot]:
    for listing in _newest_first(_assets(repo).glob(f"*/{_listing(revision)}")):
        try:
            files = json.loads(listing.read_bytes())
        except ValueError:
            listing.unlink(missing_ok=True)  # the hub is asked again, and it is written anew
        else:
            yield Snapshot(repo, revision, listing.parent.name, files, online=False)


def downloaded_snapshots(repo: str, revision: str) -> Iterator[Snapshot]:
    """Whatever any program has put in huggingface_hub's cache, which may be part of a commit."""
    refs = _cache(repo) / "refs"
    named = {ref: ref.read_text() for ref in refs.rglob("*") if ref.is_file()}
    wanted = named.get(refs / revision, revision)
    for folder in _newest_first(_cache(repo).glob("snapshots/*")):
        is_pinned = any((_assets(repo) / folder.name).glob("files-*.json"))
        was_main = not is_pinned and folder.name not in named.values()
        if folder.name == wanted or (revision == MAIN and was_main):
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            yield Snapshot(repo, revision, folder.name, files, online=False)


def _listing(revision: str) -> str:
    return "files.json" if revision == MAIN else f"files-{quote(revision, safe='')}.json"


def _cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{_folder_name(repo)}")


def _assets(repo: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "pyllama", _folder_name(repo))


def _folder_name(repo: str) -> str:
    return repo.replace("/", "--")  # distinct, because a valid name never holds "--"


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ModelLoadError(
            f"{repo!r} is gated: accept its terms at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise ModelLoadError(
            f"{constants.ENDPOINT} has no repository {repo!r}: check the name, "
            "or run `hf auth login` if it is private"
        ) from error
    except RevisionNotFoundError as error:
        raise ModelLoadError(f"{repo!r} has no such branch, tag or commit; check it") from error
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelLoadError(
            f"{repo!r} is not cached, and could not be fetched from {constants.ENDPOINT}: {reason}"
        ) from error
