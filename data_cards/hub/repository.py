"""One repository on the Hub, changed by a single commit so that nobody ever reads half a push.

The client's ``upload_folder`` would split a push into several commits. ``create_commit`` never does.
"""

import hashlib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from data_cards.base.console import notice, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import LOG_IN, explained, find_token
from data_cards.format.folders import CARD
from data_cards.hub import checks

_BATCH = 16
"""Files sent together. The Hub keeps those that arrived, and does not ask for them again."""
_BLANK = {".gitattributes", CARD}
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
        checks.check_name(repo_id)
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
        checks.check_counts({*self.files, *files}.difference(deleted), uploaded)
        additions = [CommitOperationAdd(path, files[path]) for path in uploaded]
        if CARD in uploaded:
            self._check_card(files[CARD])
        with self._talking():
            if self._head is not None:
                checks.check_ignored(self._api, self._kind, self.id, additions)
            elif self._dry_run and self._api.token:
                checks.check_may_create(self._api, self.id)
            if not self._dry_run:
                self._commit(additions, deleted)
                self._confirm({path: files[path] for path in uploaded}, deleted)
                if self._public and self._private:
                    self._api.update_repo_settings(self.id, repo_type=self._kind, private=False)
        commit = None if self._dry_run else self._head
        url = f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self.id}"
        unchanged = sorted(set(files) - set(uploaded))
        return PushResult(url, self._public, self._dry_run, uploaded, deleted, unchanged, commit)

    def _look(self) -> None:
        with self._talking():
            try:
                info = self._api.repo_info(self.id, repo_type=self._kind)
            except RepositoryNotFoundError as error:
                if error.response.status_code == 401:  # It is the token that was not found.
                    raise
                return
            self._head, self._private = info.sha, bool(info.private)
            self._list()

    def _list(self) -> None:
        tree = self._api.list_repo_tree(self.id, repo_type=self._kind, revision=self._head, recursive=True)
        self.files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _check_card(self, card: Path) -> None:
        """A dry run without a token needs no network."""
        with self._talking():
            try:
                checks.check_card(self._api, self._kind, card)
            except (httpx2.TransportError, OfflineModeIsEnabled):
                if self._api.token:
                    raise
                notice("The Hub is out of reach, so the card's YAML was not checked.")

    def _commit(self, additions: Sequence[CommitOperationAdd], deleted: Collection[str]) -> None:
        api, kind = self._api, self._kind
        if self._head is None:
            api.create_repo(self.id, repo_type=kind, private=not self._public)
            self._look()  # With a parent commit, a first push that races another is refused too.
        with progress("Uploading files", len(additions)) as advance:
            for start in range(0, len(additions), _BATCH):
                try:
                    api.preupload_lfs_files(
                        self.id, batch := additions[start : start + _BATCH], repo_type=kind, free_memory=False
                    )
                except ConnectionError:
                    # Xet drops the Hub's reason for refusing a write token. Asking again raises it.
                    checks.request(api, "GET", f"{kind}s/{self.id}/xet-write-token/main")
                    raise
                advance(len(batch))
        if additions or deleted:
            operations: list[CommitOperation] = [*additions, *(CommitOperationDelete(path) for path in deleted)]
            message = f"Push the {kind} with prefkit"
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warnings while validating metadata")  # They were shown already.
                self._head = api.create_commit(
                    self.id, operations, commit_message=message, repo_type=kind, parent_commit=self._head
                ).oid
            self._list()

    def _confirm(self, uploaded: Mapping[str, Path], deleted: Collection[str]) -> None:
        """Only what the Hub lists in the new commit counts as done."""
        wrong = [path for path, file in uploaded.items() if not self._holds(path, file)]
        if wrong := wrong + [path for path in deleted if path in self.files]:
            raise PrefkitError(
                f"The Hub's commit {self._head} of {self.id} differs from what was sent, in {checks.listed(wrong)}. "
                "Run the same command again to finish."
            )

    def _holds(self, path: str, file: Path) -> bool:
        remote = self.files.get(path)
        if remote is None or remote.size != file.stat().st_size:
            return False
        git_hash = hashlib.sha256 if len(remote.blob_id) == 64 else hashlib.sha1  # A repository uses either.
        digest = hashlib.sha256() if remote.lfs else git_hash(b"blob %d\0" % remote.size, usedforsecurity=False)
        with file.open("rb") as stream:
            found = hashlib.file_digest(stream, lambda: digest).hexdigest()
        return found == (remote.lfs.sha256 if remote.lfs else remote.blob_id)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        with disable_progress_bars(), explained(f"push to {self.id}", self.id, "Run the same command again to finish."):
            yield
