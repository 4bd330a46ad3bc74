"""The record of a write in progress, kept in the user's state directory."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from compilefix.errors import CompilefixError
from compilefix.source.change import Change

LOCK_TIMEOUT = 300
"""In seconds."""
MANIFEST = "manifest.json"
STARTED_MARKER = "started"


@dataclass(frozen=True)
class JournalEntry:
    path: Path
    temporary_path: Path
    """Beside `path`, because only a rename within one file system is atomic."""
    backup_path: Path
    """Holds the original content of `path`. It does not exist if `path` is created."""
    new_digest: str

    def is_original(self) -> bool:
        if not self.backup_path.exists():
            return not self.path.exists()
        return self.path.is_file() and self.path.read_bytes() == self.backup_path.read_bytes()

    def is_rewritten(self) -> bool:
        return self.path.is_file() and _compute_digest(self.path.read_bytes()) == self.new_digest


@dataclass(frozen=True)
class Journal:
    """Use only while holding `lock_journals`. A journal found then belongs to a dead process."""

    directory: Path

    @classmethod
    def allocate(cls) -> Journal:
        return cls(get_state_directory() / "journals" / secrets.token_hex(8))

    def record_changes(self, changes: Sequence[Change]) -> None:
        self.directory.mkdir(0o700, parents=True)
        for index, change in enumerate(changes):
            if not change.is_creation:
                write_durably(self._get_backup_path(index, change.path), change.old.encode())
        manifest = [(str(change.path), _compute_digest(change.new.encode())) for change in changes]
        write_durably(self.directory / "incomplete", json.dumps(manifest).encode())
        (self.directory / "incomplete").rename(self.directory / MANIFEST)

    def read_entries(self) -> list[JournalEntry]:
        """Return no entries if the process died before it had recorded all of them."""
        if not (self.directory / MANIFEST).exists():
            return []
        entries = []
        for index, (name, digest) in enumerate(json.loads((self.directory / MANIFEST).read_text())):
            path = Path(name)
            temporary_path = path.with_name(f".compilefix-{self.directory.name}-{index}")
            entries.append(
                JournalEntry(path, temporary_path, self._get_backup_path(index, path), digest)
            )
        return entries

    def mark_started(self) -> None:
        """Record that project files may be replaced from now on."""
        write_durably(self.directory / STARTED_MARKER, b"")

    def has_started(self) -> bool:
        return (self.directory / STARTED_MARKER).exists()

    def remove_temporary_files(self) -> None:
        for entry in self.read_entries():
            if entry.temporary_path.exists():  # unlink fails on a read-only file system regardless
                entry.temporary_path.unlink()

    def discard(self) -> None:
        self.remove_temporary_files()
        (self.directory / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def archive(self) -> Path:
        """Close the journal, and return the directory that keeps its backups."""
        self.remove_temporary_files()
        archive_directory = get_state_directory() / "backups"
        archive_directory.mkdir(exist_ok=True)
        return self.directory.move_into(archive_directory)

    def _get_backup_path(self, index: int, path: Path) -> Path:
        return self.directory / str(index) / path.name


def get_state_directory() -> Path:
    return Path(os.environ.get("COMPILEFIX_STATE_DIR") or platformdirs.user_state_dir("compilefix"))


def list_journals() -> list[Journal]:
    return [Journal(path) for path in sorted(get_state_directory().glob("journals/*/"))]


@contextlib.contextmanager
def lock_journals() -> Iterator[None]:
    """One lock serves all projects, since project roots can be nested."""
    directory = get_state_directory()
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(directory / "write.lock", timeout=LOCK_TIMEOUT))
        except filelock.Timeout as error:
            raise CompilefixError(
                f"nothing was written: another apply has held {error.lock_file} "
                f"for {LOCK_TIMEOUT} seconds"
            ) from None
        except OSError as error:
            raise CompilefixError(
                f"nothing was written: cannot use the state directory {directory} "
                f"({error.strerror}); set COMPILEFIX_STATE_DIR to a writable directory"
            ) from None
        yield


def write_durably(path: Path, content: bytes) -> None:
    """Create `path`, readable only by its owner, and flush `content` to the disk."""
    path.parent.mkdir(exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
