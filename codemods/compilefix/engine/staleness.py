"""Detects changes on disk that invalidate the rewrites of a running `apply`."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.project.files import Files, read_searchable_text
from compilefix.source.change import Change
from compilefix.source.file import SourceFile, UnreadableError, format_path


class ProjectBaseline:
    """The project as it is before any of its code runs."""

    def __init__(self, files: Files, settings_root: Path | None) -> None:
        self.files = files
        self.texts = {path: _get_text(files, path) for path in files.searchable_paths}
        directories = filter(None, (*files.roots, settings_root))
        manifests = (directory / "pyproject.toml" for directory in directories)
        self.manifests = {path: read_searchable_text(path) for path in manifests}

    def require_current(self, changes: Sequence[Change], executed: Collection[Path]) -> None:
        """Raise if the rewrites may depend on a change. Validation ran the files `executed`."""
        for path in self._find_relevant_changes(changes, executed):
            raise CompilefixError(
                f"nothing was written: {format_path(path)} changed during the run; run apply again"
            )

    def _find_relevant_changes(
        self, changes: Sequence[Change], executed: Collection[Path]
    ) -> Iterator[Path]:
        yield from (p for p, text in self.manifests.items() if read_searchable_text(p) != text)
        current = self.files.reload()
        texts = {path: _get_text(current, path) for path in current.searchable_paths}
        dependencies = {*self.files.parsed, *executed}
        ignored = self._find_code_snapshots(texts, changes)
        for path in sorted((self.texts.keys() | texts.keys()) - ignored):
            old, new = self.texts.get(path, ""), texts.get(path, "")
            if old == new or self._differs_only_in_comments(path, current):
                continue
            if path in dependencies or new is None or self.files.dependencies.is_affected_by(new):
                yield path
        yield from self.files.find_changed_imports(current)
        yield from self._find_new_configuration_mentions(current)

    def _differs_only_in_comments(self, path: Path, current: Files) -> bool:
        if path not in self.texts or path not in current.searchable_paths:
            return False
        old, new = self.files.get_source(path), current.get_source(path)
        return bool(old and new and _has_same_syntax(old, new))

    def _find_code_snapshots(
        self, texts: dict[Path, str | None], changes: Sequence[Change]
    ) -> set[Path]:
        """Return the copy of the project's code that a training job saved in a new directory.

        It includes every edited file, so it keeps working with its own copies.
        """
        known_texts, known_directories = set(self.texts.values()), {p.parent for p in self.texts}
        new_paths = (path for path in texts if path.parent not in known_directories)
        copies = {path for path in new_paths if texts[path] in known_texts}
        copied_texts = {texts[path] for path in copies}
        edited_texts = {self.texts[change.path] for change in changes if not change.is_creation}
        return copies if edited_texts <= copied_texts else set()

    def _find_new_configuration_mentions(self, current: Files) -> Iterator[Path]:
        """In JSON, a bare name is treated as data, and `module.Name` for a reference."""
        words = [word for word, path in self.files.dependencies.words.items() if path is None]
        names = "|".join(map(re.escape, words))
        qualified_name, name_in_value = rf'\w[.:]({names})"', rf"\b({names})\b(?![ \t]*[:=])"
        for path in current.configurations if words else ():
            pattern = qualified_name if path.suffix == ".json" else name_in_value
            if re.search(pattern, read_searchable_text(path) or ""):
                yield path


def _get_text(files: Files, path: Path) -> str | None:
    source = files.get_source(path)
    return source.text + source.unparsed_code if source else read_searchable_text(path)


def _has_same_syntax(old: SourceFile, new: SourceFile) -> bool:
    try:
        return old.unparsed_code == new.unparsed_code and ast.compare(old.parse(), new.parse())
    except UnreadableError, RecursionError:
        return False
