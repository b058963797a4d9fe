"""One commit of a repository: its file names, and its files in huggingface_hub's cache."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from pyllama.errors import ModelLoadError
from pyllama.hub._atomic import create_once

_LISTING = "files.json"
_LISTING_TIMEOUT = 10.0


class NotCachedError(Exception):
    """A file is needed that only the network could give."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    files: list[str]
    online: bool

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
            return Path(huggingface_hub.hf_hub_download(self.repo, filename, revision=self.commit))


def current_snapshot(repo: str) -> Snapshot:
    """Ask the hub for the head of the repository."""
    with _hub_errors(repo):
        info = huggingface_hub.HfApi().model_info(repo, timeout=_LISTING_TIMEOUT)
    if info.sha is None or not re.fullmatch("[0-9a-f]{40}", info.sha):
        raise ModelLoadError(f"{constants.ENDPOINT} named no valid commit for {repo!r}")
    return Snapshot(repo, info.sha, [file.rfilename for file in info.siblings or ()], online=True)


def remember(snapshot: Snapshot) -> None:
    """Keep the file names, since the cache alone cannot tell one model from one of several."""
    listing = json.dumps(snapshot.files)
    create_once(snapshot.assets / _LISTING, lambda path: path.write_text(listing))


def remembered_snapshots(repo: str) -> Iterator[Snapshot]:
    for listing in _newest_first(_assets(repo).glob(f"*/{_LISTING}")):
        try:
            files = json.loads(listing.read_bytes())
        except ValueError:
            listing.unlink(missing_ok=True)  # the hub is asked again, and it is written anew
        else:
            yield Snapshot(repo, listing.parent.name, files, online=False)


def downloaded_snapshots(repo: str) -> Iterator[Snapshot]:
    """Whatever any program has put in huggingface_hub's cache, which may be part of a commit."""
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{_folder_name(repo)}", "snapshots")
    for folder in _newest_first(snapshots.glob("*")):
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        yield Snapshot(repo, folder.name, files, online=False)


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
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelLoadError(
            f"{repo!r} is not cached, and could not be fetched from {constants.ENDPOINT}: {reason}"
        ) from error
