"""One repository on the Hub, changed by a single commit so that nobody ever reads half a push."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_errors import LOG_IN, explained, find_token
from data_cards.base.hub_ids import check_repo_id

_BATCH = 16
"""Files sent together. The Hub keeps those that arrived, and does not ask for them again."""
_BLANK = {".gitattributes", "README.md"}
"""What a repository made on the Hub's site starts with."""


@dataclass(frozen=True)
class PushResult:
    """What a push did, or in a dry run would do. Paths are the repository's."""

    url: str
    public: bool
    dry_run: bool
    uploaded: list[str]
    deleted: list[str]
    unchanged: list[str]
    commit: str | None
    """The commit that holds the result; ``None`` in a dry run."""


class Repository:
    """A repository as it stood when this was made. It need not exist yet."""

    def __init__(self, repo_id: str, kind: Literal["dataset", "model"], *, public: bool, dry_run: bool) -> None:
        check_repo_id(repo_id)
        self.id = repo_id
        self.files: dict[str, RepoFile] = {}
        self._kind, self._public, self._dry_run = kind, public, dry_run
        self._head: str | None = None
        self._private = not public
        self._api = HfApi(token=find_token())
        if self._api.token:
            self._look()
        elif dry_run:
            notice("There is no Hub token, so this dry run does not know what the repository already holds.")
        else:
            raise PrefkitError(f"Cannot push to {repo_id}: there is no Hub token. {LOG_IN} to one with write access.")
        if not self._private and not public:
            raise PrefkitError(f"{repo_id} is public, so this push would be too. Add --public, or use another name.")

    @property
    def is_blank(self) -> bool:
        return set(self.files) <= _BLANK

    def download(self, path: str) -> Path:
        """One of ``files``, in the Hub's cache."""
        with self._talking():
            return Path(self._api.hf_hub_download(self.id, path, repo_type=self._kind, revision=self._head))

    def push(self, files: Mapping[str, Path], stale: Collection[str] = ()) -> PushResult:
        """Upload those of ``files`` that differ, and delete those of ``stale`` that exist."""
        uploaded = sorted(path for path, file in files.items() if not self._holds(path, file))
        deleted = sorted(set(stale) & set(self.files) - set(files))
        commit = None
        if not self._dry_run:
            with self._talking():
                commit = self._commit({path: files[path] for path in uploaded}, deleted)
        url = f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self.id}"
        unchanged = sorted(set(files) - set(uploaded))
        return PushResult(url, self._public, self._dry_run, uploaded, deleted, unchanged, commit)

    def _look(self) -> None:
        with self._talking():
            try:
                info = self._api.repo_info(self.id, repo_type=self._kind)
            except RepositoryNotFoundError:
                return
            self._head, self._private = info.sha, bool(info.private)
            tree = self._api.list_repo_tree(self.id, repo_type=self._kind, revision=self._head, recursive=True)
            self.files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _commit(self, files: Mapping[str, Path], deleted: Collection[str]) -> str | None:
        api, kind, commit = self._api, self._kind, self._head
        if self._head is None:
            api.create_repo(self.id, repo_type=kind, private=not self._public)
        additions: list[CommitOperationAdd] = []
        paths = list(files)
        with progress("Uploading files", len(paths)) as advance:
            for start in range(0, len(paths), _BATCH):
                batch = [CommitOperationAdd(path, files[path]) for path in paths[start : start + _BATCH]]
                api.preupload_lfs_files(self.id, batch, repo_type=kind, free_memory=False)
                additions += batch
                advance(len(batch))
        if additions or deleted:
            operations: list[CommitOperation] = [*additions, *(CommitOperationDelete(path) for path in deleted)]
            message = f"Push the {kind} with prefkit"
            commit = api.create_commit(
                self.id, operations, commit_message=message, repo_type=kind, parent_commit=self._head
            ).oid
        if self._public and self._private:
            api.update_repo_settings(self.id, repo_type=kind, private=False)
        return commit

    def _holds(self, path: str, file: Path) -> bool:
        remote = self.files.get(path)
        if remote is None or remote.size != file.stat().st_size:
            return False
        digest = hashlib.sha256() if remote.lfs else hashlib.sha1(b"blob %d\0" % remote.size, usedforsecurity=False)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, lambda: digest).hexdigest()
        return found == (remote.lfs.sha256 if remote.lfs else remote.blob_id)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        with disable_progress_bars(), explained(f"push to {self.id}", self.id, "Run the same command again to finish."):
            yield
