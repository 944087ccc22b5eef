"""One repository on the Hub, changed by a single commit so that nobody ever reads half a push.

The client's ``upload_folder`` would split a push into several commits. ``create_commit`` never does. What the Hub would
refuse or drop is found out before a repository is made or a byte is sent.
"""

import hashlib
import posixpath
import warnings
from base64 import b64encode
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import httpx2
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    get_session,
    hf_raise_for_status,
)
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, validate_repo_id  # type: ignore[attr-defined]

from data_cards.base.console import notice, printable, progress
from data_cards.base.errors import PrefkitError
from data_cards.base.hub_client import LOG_IN, explained, find_token
from data_cards.card.user_text import UserText, read_user_text
from data_cards.format.folders import CARD

_FOLDER_FILES, _COMMIT_FILES = 10_000, 25_000
"""The Hub's own limits."""
_ASKED_TOGETHER = 256
_BATCH = 16
"""Files sent together. The Hub keeps those that arrived, and does not ask for them again."""
_AGAIN = "Run the same command again to finish."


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


def check_name(repo_id: str) -> None:
    """The message leaves the name out, since it may be a token that was pasted in the wrong place."""
    with suppress(HFValidationError):
        validate_repo_id(repo_id)
        if "/" in repo_id:
            return
    raise PrefkitError(
        "The repository should be named as user/name. Each part has up to 96 letters, digits, '-', '_' and '.', "
        "with no '--' or '..', no '-' or '.' at either end, and no '.git' at the end."
    )


def check_counts(resulting: Collection[str], uploaded: Collection[str]) -> None:
    """``resulting`` are the repository's paths after the push."""
    for folder, count in Counter(map(posixpath.dirname, resulting)).items():
        if count > _FOLDER_FILES:
            raise PrefkitError(f"{folder}/ would have {count:,} files. The Hub allows {_FOLDER_FILES:,}: split it.")
    if len(uploaded) > _COMMIT_FILES:
        raise PrefkitError(f"The push has {len(uploaded):,} files. The Hub allows {_COMMIT_FILES:,}: split it.")


class Repository:
    """A repository as it stood when this was made. It need not exist yet."""

    def __init__(self, repo_id: str, kind: Literal["dataset", "model"], *, public: bool, dry_run: bool) -> None:
        check_name(repo_id)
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
            raise PrefkitError(f"Cannot push to {repo_id}: there is no Hub token with write access. {LOG_IN}")
        if not self._private and not public:
            raise PrefkitError(f"{repo_id} is public, so this push would be too. Add --public, or use another name.")

    @property
    def is_blank(self) -> bool:
        """Whether it has no more than one that was made on the Hub's site starts with."""
        return set(self.files) <= {".gitattributes", CARD}

    def download(self, path: str) -> Path:
        """One of ``files``, in the Hub's cache."""
        with self._talking():
            return Path(self._api.hf_hub_download(self.id, path, repo_type=self._kind, revision=self._head))

    def user_text(self, card: Path) -> UserText:
        """That of the local ``card``, and the Hub's wherever it says nothing. The user is told of any other edits."""
        local = read_user_text(card)
        if CARD not in self.files or (card.is_file() and self._holds(CARD, card)):
            return local
        merged = local.or_else(remote := read_user_text(self.download(CARD)))
        if reason := remote.lost_in(merged.header):
            notice(f"warning: the card of {self.id} {reason}. After a push, that is only in the repository's history.")
        if merged.section != local.section:
            notice("Keeping the card's own section from the Hub, since this folder's is empty.")
        return merged

    def push(self, files: Mapping[str, Path], stale: Collection[str] = ()) -> PushResult:
        """Upload those of ``files`` that differ, and delete those of ``stale`` that exist."""
        uploaded = sorted(path for path, file in files.items() if not self._holds(path, file))
        deleted = sorted(set(stale) & set(self.files) - set(files))
        check_counts({*self.files, *files}.difference(deleted), uploaded)
        additions = [CommitOperationAdd(path, files[path]) for path in uploaded]
        with self._talking():
            if CARD in uploaded:
                self._check_card(files[CARD])
            if self._head is not None:
                self._check_ignored(additions)
            elif self._dry_run and self._api.token:
                self._check_may_create()
            if not self._dry_run:
                self._commit(additions, deleted)
                # Only what the Hub lists in the new commit counts as done.
                wrong = [path for path in uploaded if not self._holds(path, files[path])]
                if wrong := wrong + [path for path in deleted if path in self.files]:
                    raise PrefkitError(f"The Hub's commit differs from what was sent, in {_listed(wrong)}. {_AGAIN}")
                if self._public and self._private:
                    self._api.update_repo_settings(self.id, repo_type=self._kind, private=False)
        commit = None if self._dry_run else self._head
        url = f"{self._api.endpoint}/{'datasets/' if self._kind == 'dataset' else ''}{self.id}"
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
        """The Hub judges the card's own text. ``RepoCard.validate`` would send it YAML that was loaded and dumped."""
        try:
            asked = {"content": card.read_bytes().decode(), "repoType": self._kind}
            response = self._request("POST", "validate-yaml", asked, allowed=400)
        except UnicodeDecodeError:
            raise PrefkitError(f"{card} is not UTF-8, which the Hub needs. Save it as UTF-8, and push again.") from None
        except (httpx2.TransportError, OfflineModeIsEnabled):
            if self._api.token:  # Only a dry run has none, and that needs no network.
                raise
            notice("The Hub is out of reach, so the card's YAML was not checked.")
            return
        found = response.json()
        for warning in found.get("warnings", ()):
            notice(f"warning: the Hub says of the card's YAML: {printable(warning.get('message'))}")
        if response.status_code == 400:
            errors = "; ".join(printable(error.get("message")) for error in found.get("errors", ()))
            raise PrefkitError(
                f"The Hub refuses the card's YAML, so nothing was pushed: {errors or printable(found.get('error'))}\n"
                f"Correct it at the top of the folder's {card.name}, and push again."
            )

    def _check_ignored(self, additions: Sequence[CommitOperationAdd]) -> None:
        """The client leaves out what an existing repository's ``.gitignore`` matches, and commits the rest."""
        infos = {addition.path_in_repo: addition.upload_info for addition in additions}
        files = [{"path": path, "size": i.size, "sample": b64encode(i.sample).decode()} for path, i in infos.items()]
        for start in range(0, len(files), _ASKED_TOGETHER):
            asked = {"files": files[start : start + _ASKED_TOGETHER]}
            answers = self._request("POST", f"{self._kind}s/{self.id}/preupload/main", asked).json()["files"]
            if ignored := [answer["path"] for answer in answers if answer["shouldIgnore"]]:
                raise PrefkitError(
                    f"The .gitignore of {self.id} makes the Hub drop {_listed(ignored)}, so nothing was pushed. "
                    "Edit or delete .gitignore on the Hub, or push to another name."
                )

    def _check_may_create(self) -> None:
        """What a dry run can know without trying. A fine-grained token is left for the push itself to try."""
        account, owner = self._api.whoami(), self.id.partition("/")[0]
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise PrefkitError(f"Cannot push to {self.id}: the Hub token may only read. Use one with write access.")
        owners = [account["name"], *(organization["name"] for organization in account.get("orgs", ()))]
        if role == "write" and owner.lower() not in map(str.lower, owners):
            raise PrefkitError(f"Cannot push to {self.id}: the token's owner may write only under {', '.join(owners)}.")

    def _commit(self, additions: Sequence[CommitOperationAdd], deleted: Collection[str]) -> None:
        api, kind = self._api, self._kind
        if self._head is None:
            api.create_repo(self.id, repo_type=kind, private=not self._public)
            self._look()  # With a parent commit, a first push that races another is refused too.
        with progress("Uploading files", len(additions)) as advance:
            for start in range(0, len(additions), _BATCH):
                batch = additions[start : start + _BATCH]
                try:
                    api.preupload_lfs_files(self.id, batch, repo_type=kind, free_memory=False)
                except ConnectionError:
                    # Xet drops the Hub's reason for refusing a write token. Asking again raises it.
                    self._request("GET", f"{kind}s/{self.id}/xet-write-token/main")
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

    def _request(self, method: str, route: str, asked: Any = None, allowed: int = 200) -> httpx2.Response:
        """A route of the Hub's API that the client calls only in the middle of a commit."""
        url, headers = f"{self._api.endpoint}/api/{route}", build_hf_headers(token=self._api.token)
        response: httpx2.Response = get_session().request(method, url, json=asked, headers=headers, timeout=60)
        if response.status_code != allowed:
            hf_raise_for_status(response)
        return response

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
        with disable_progress_bars(), explained(f"push to {self.id}", _AGAIN):
            yield


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
