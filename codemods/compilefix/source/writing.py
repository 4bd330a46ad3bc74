"""Writes a set of changes, all or none, and rolls back a write whose process was killed."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.source.change import Change
from compilefix.source.discover import find_project_root
from compilefix.source.file import AbsentFile, SourceFile, format_path
from compilefix.source.journal import (
    Journal,
    JournalEntry,
    list_journals,
    lock_journals,
    write_durably,
)

logger = logging.getLogger("compilefix")


def write_all(changes: Sequence[Change], precondition: Callable[[], None] = lambda: None) -> None:
    """Write `changes` unless `precondition` raises. No other apply writes in between."""
    if not changes:
        return
    with lock_journals():
        precondition()
        # A new module is written before the files that import it.
        changes = sorted(changes, key=lambda change: not change.is_creation)
        journal = Journal.allocate()
        try:
            _replace_files(journal, changes)
        except BaseException as error:
            _undo_failed_write(journal)
            if isinstance(error, OSError):
                raise CompilefixError(f"nothing was written: {_describe_error(error)}") from None
            raise
        journal.discard()


def recover_interrupted_writes(paths: Sequence[Path]) -> None:
    """Roll back each write that a killed process left incomplete in the projects of `paths`."""
    if not list_journals():
        return
    roots = {find_project_root(path.resolve()) for path in paths}
    with lock_journals():
        try:
            for journal in list_journals():
                entries = journal.read_entries()
                if not entries or any(_is_in_projects(entry.path, roots) for entry in entries):
                    _recover_write(journal, entries)
        except OSError as error:
            cause = _describe_error(error)
            raise CompilefixError(f"cannot roll back an interrupted apply: {cause}") from None


def _is_in_projects(path: Path, roots: set[Path]) -> bool:
    return any(map(path.is_relative_to, roots))


def _replace_files(journal: Journal, changes: Sequence[Change]) -> None:
    for change in changes:
        _require_unchanged(change.old)
    journal.record_changes(changes)
    entries = journal.read_entries()
    for entry, change in zip(entries, changes, strict=True):
        _stage_content(entry, change.new.encode())
    journal.mark_started()
    for entry, change in zip(entries, changes, strict=True):
        _require_unchanged(change.old)
        os.replace(entry.temporary_path, entry.path)


def _undo_failed_write(journal: Journal) -> None:
    try:
        journal.remove_temporary_files()
        rewritten = filter(JournalEntry.is_rewritten, journal.read_entries())
        _restore_originals(rewritten if journal.has_started() else ())
        journal.discard()
    except OSError as error:
        raise CompilefixError(
            f"the rewrites may be partly written, and rolling back failed: "
            f"{_describe_error(error)}; the next apply retries the rollback"
        ) from None


def _recover_write(journal: Journal, entries: Sequence[JournalEntry]) -> None:
    """Only a file that still has exactly the content that the killed process wrote is restored."""
    rewritten = [entry for entry in entries if entry.is_rewritten()]
    edited = [entry for entry in entries if entry not in rewritten and not entry.is_original()]
    is_deleted = not any(entry.path.exists() for entry in entries)
    if not journal.has_started() or is_deleted or len(rewritten) == len(entries):
        journal.discard()
    elif edited:
        original = [entry for entry in entries if entry not in (*rewritten, *edited)]
        groups = {"edited since": edited, "rewritten": rewritten, "not rewritten": original}
        states = "; ".join(f"{name}: {_join_paths(g)}" for name, g in groups.items() if g)
        raise CompilefixError(
            f"an earlier apply was interrupted, and its rewrites may be partly written ({states}). "
            f"No file was changed now. The originals are in {journal.archive()}. "
            f"Check these files, then run apply again."
        )
    else:
        journal.remove_temporary_files()
        _restore_originals(rewritten)
        journal.discard()
        if rewritten:
            logger.warning("An earlier apply was interrupted. Restored %s.", _join_paths(rewritten))


def _restore_originals(entries: Iterable[JournalEntry]) -> None:
    for entry in entries:
        if entry.backup_path.exists():
            _stage_content(entry, entry.backup_path.read_bytes())
            os.replace(entry.temporary_path, entry.path)
        else:
            entry.path.unlink()


def _require_unchanged(file: SourceFile) -> None:
    if isinstance(file, AbsentFile) and not file.path.exists(follow_symlinks=False):
        return
    if not file.path.is_file() or file.path.read_bytes() != file.encode():
        raise CompilefixError(
            f"nothing was written: {format_path(file.path)} changed during the run"
        )
    if not (os.access(file.path, os.W_OK) and file.path.stat().st_mode & 0o222):
        raise CompilefixError(f"nothing was written: {format_path(file.path)} is read-only")


def _stage_content(entry: JournalEntry, content: bytes) -> None:
    """Write `content` to the temporary path, with the owner and permissions of `entry.path`.

    A new module takes those of its package's `__init__.py`.
    """
    model = entry.path if entry.path.exists() else entry.path.with_name("__init__.py")
    write_durably(entry.temporary_path, content)
    if hasattr(os, "chown"):  # or root, as in a container, would take the file from its owner
        with suppress(PermissionError):
            status = model.stat()
            os.chown(entry.temporary_path, status.st_uid, status.st_gid)
    shutil.copystat(model, entry.temporary_path)  # with access control lists
    os.utime(entry.temporary_path)


def _describe_error(error: OSError) -> str:
    location = f" in {format_path(Path(error.filename).parent)}" if error.filename else ""
    return f"{error.strerror or error}{location}"


def _join_paths(entries: Iterable[JournalEntry]) -> str:
    return ", ".join(format_path(entry.path) for entry in entries)
