"""One commit of a repository: the names of its files, and those of them that are on disk.

After `fetch("someone/model")`, these files are under `HF_HOME`:

    hub/models--someone--model/snapshots/COMMIT/model.gguf    the download
    hub/models--someone--model/refs/main                      the text COMMIT
    assets/pyllama/someone--model/COMMIT/files.json           ["README.md", "model.gguf"]

`hub/` is huggingface_hub's cache, which other programs share. `assets/pyllama/` is ours. It has the
commit's *listing*, which names all its files, downloaded or not. The next `fetch` needs the listing
to work with no request, since the downloads do not show whether the repository has other models.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name

from pyllama._support.file_lock import locked_file
from pyllama._support.files import write_atomically
from pyllama.errors import ModelLoadError

MAIN = "main"
_COMMIT_HASH = re.compile("[0-9a-f]{40,}")  # 40 digits for SHA-1, and 64 for SHA-256
_LISTING_TIMEOUT = 10.0


class NotCachedError(Exception):
    """What was asked for is not on disk, and would have to be downloaded."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    revision: str
    """The branch, tag or commit that the caller asked for, which led to `commit`."""
    commit: str
    files: list[str]
    online: bool
    """Whether the hub has just listed this commit. Only then does `path` download anything."""
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each large file, as the hub lists it."""

    @property
    def assets(self) -> Path:
        """Our folder for this commit, which holds its listing and its converted models."""
        return _assets_folder(self.repo) / self.commit

    def path(self, filename: str) -> Path:
        """Where the file is in the cache. A missing file is downloaded and checked first."""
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

    def save_listing(self) -> None:
        listing = json.dumps(self.files)
        path = self.assets / _listing_name(self.revision)
        create_once(path, lambda partial: partial.write_text(listing))

    def save_ref(self) -> None:
        """Record in huggingface_hub's cache that `revision` stands for `commit`.

        Without this ref, other programs cannot find the files offline, and `hf cache prune`
        deletes them. huggingface_hub writes a ref only when it resolves a branch or tag itself.
        We download by commit, so that a push during a fetch cannot mix the files of two commits.
        """
        cache = _cache_folder(self.repo)
        ref = cache / "refs" / self.revision
        # A saved listing may be older than a ref that another program has written since.
        may_write = self.online or not ref.exists()
        # To huggingface_hub, a ref to a commit with no downloads means a damaged cache.
        has_downloads = (cache / "snapshots" / self.commit).is_dir()
        if may_write and has_downloads and self.revision != self.commit:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(self.commit)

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
            # `path` is a link to the downloaded data. Without the link, the file does not count as
            # cached. So if a Ctrl-C stopped this check, the next fetch makes the check again.
            path.unlink(missing_ok=True)
            raise


def current_snapshot(repo: str, revision: str) -> Snapshot:
    """Ask the hub which commit the revision stands for, and which files that commit has."""
    with _hub_errors(repo):
        info = huggingface_hub.HfApi().model_info(
            repo,
            revision=None if revision == MAIN else revision,
            files_metadata=True,
            timeout=_LISTING_TIMEOUT,
        )
    if info.sha is None or not _COMMIT_HASH.fullmatch(info.sha):  # it becomes a folder's name
        raise ModelLoadError(f"{constants.ENDPOINT} named no valid commit for {repo!r}")
    files = [file.rfilename for file in info.siblings or ()]
    hashes = {file.rfilename: file.lfs.sha256 for file in info.siblings or () if file.lfs}
    return Snapshot(repo, revision, info.sha, files, online=True, hashes=hashes)


def listed_snapshots(repo: str, revision: str) -> Iterator[Snapshot]:
    """The commits of this revision whose listings we have saved, newest first."""
    for listing in _newest_first(_assets_folder(repo).glob(f"*/{_listing_name(revision)}")):
        try:
            files = json.loads(listing.read_bytes())
        except ValueError:
            listing.unlink(missing_ok=True)  # so that the caller asks the hub, and saves a new one
        else:
            yield Snapshot(repo, revision, listing.parent.name, files, online=False)


def downloaded_snapshots(repo: str, revision: str) -> Iterator[Snapshot]:
    """The commits of this revision from which any program has downloaded files.

    The commit that the revision's ref names comes first, and then the others, newest first. Their
    `files` are only those that were downloaded.
    """
    # `scan_cache_dir` would leave the whole repository out if one ref named a commit that has no
    # downloads, and huggingface_hub itself writes such a ref when it finds that a file is absent.
    refs = _cache_folder(repo) / "refs"
    commit_of = {ref: ref.read_text().strip() for ref in refs.rglob("*") if ref.is_file()}
    wanted = commit_of.get(refs / revision, revision)
    folders = _newest_first(_cache_folder(repo).glob("snapshots/*/"))
    for folder in sorted(folders, key=lambda each: each.name != wanted):
        # When main moves on, its earlier commit is left with no ref. So a commit with no ref counts
        # as main, unless one of our listings shows that it was fetched as another revision.
        other_listings = (_assets_folder(repo) / folder.name).glob("files-*.json")
        was_main = folder.name not in commit_of.values() and not any(other_listings)
        if folder.name == wanted or (revision == MAIN and was_main):
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            yield Snapshot(repo, revision, folder.name, files, online=False)


def create_once(path: Path, write: Callable[[Path], object]) -> None:
    """Have `write` make the file unless it exists. Wait for any process that is making it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked_file(Path(f"{path}.lock"), timeout=math.inf):
        if not path.exists():
            # The name of the partial file is fixed, so what a killed writer left is overwritten.
            write_atomically(path, write, partial=Path(f"{path}.partial"))


def _listing_name(revision: str) -> str:
    return "files.json" if revision == MAIN else f"files-{quote(revision, safe='')}.json"


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _assets_folder(repo: str) -> Path:
    # `cached_assets_path` would create the folder, and a lookup must work in a read-only cache.
    # Two repositories cannot get the same folder, because a valid name never contains "--".
    return Path(constants.HF_ASSETS_CACHE, "pyllama", repo.replace("/", "--"))


@contextlib.contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    """Turn the failure of a request into a `ModelLoadError` that says what to do."""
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
    except Exception as error:  # the HTTP client's errors and huggingface_hub's share no base
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelLoadError(
            f"{repo!r} is not cached, and could not be fetched from {constants.ENDPOINT}: {reason}"
        ) from error
