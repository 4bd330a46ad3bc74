"""The project as it is on disk. Each file is read, searched and parsed when first needed."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from compilefix.source.discover import find_project_root, find_python_files
from compilefix.source.file import OUT_OF_MEMORY, AbsentFile, Place, SourceFile, UnreadableError
from compilefix.source.formats import get_file_format
from compilefix.source.inventory import CONFIGURATION_SUFFIXES, Inventory, list_project_files
from compilefix.syntax.index import SyntaxTree

MAX_CONFIGURATION_SIZE = 20_000_000
MAX_SEARCHABLE_SIZE = 200_000_000
"""In bytes. A larger Python file counts as a match for every search."""
LIBRARIES = sys.stdlib_module_names | {"torch", "einops", "numpy"}
SEARCHES_WITHOUT_INDEX = 20
"""Building the word index costs about as much as this many linear searches."""
LITERAL_PREFIX = re.compile(r"(?:\\b)?(\w+)(?![*?{])")
WORDS_ONLY = bytes(c if re.match(rb"\w", bytes([c])) else ord(" ") for c in range(256))


@dataclass
class FileDependencies:
    """The reads and searches that a result depends on."""

    read: set[Path] = field(default_factory=set)
    patterns: set[str] = field(default_factory=set)
    words: dict[str, Path | None] = field(default_factory=dict)
    """The result of `find_opaque_mention` for each word."""
    torch: bool = False
    """Whether the version of torch was read."""
    searches: set[tuple[str, str]] = field(default_factory=set)
    """Each `pattern` and `relevance` that `Project.find_modules` received."""

    def is_affected_by(self, text: str) -> bool:
        """Return whether a file with `text` could change the result of a search."""
        return any(
            all(any(compile_search(p)(text)) for p in patterns) for patterns in self.searches
        )


class Files:
    def __init__(
        self,
        paths: Sequence[Path],
        extra_paths: Iterable[Path] = (),
        buffers: Iterable[SourceFile] = (),
    ) -> None:
        self.buffers = {source.path: source for source in buffers}
        """Content that overrides the files on disk, such as an editor's unsaved text."""
        self.input_paths = [path.resolve() for path in paths]
        self._input_files = find_python_files(paths, self.buffers)
        self.selected = dict.fromkeys(self._input_files).keys()
        self._extra_paths = [path.resolve() for path in extra_paths]
        self.roots = sorted(
            {find_project_root(path) for path in (*self.input_paths, *self._extra_paths)}
        )
        self.unreadable: dict[Path, UnreadableError] = {}
        self.parsed: set[Path] = set()
        self.dependencies = FileDependencies()
        self._unreadable_texts: dict[Path, str | None] = {}
        self._disk_sources: dict[Path, SourceFile] = {}
        self._trees: dict[SourceFile, SyntaxTree] = {}
        self._matches: dict[str, list[Path]] = {}
        self._import_root_cache: dict[Path, Path] = {}
        self._imports: dict[tuple[Path, str, int], Path | None] = {}

    def select_paths(self, paths: Iterable[Path]) -> None:
        """Restrict edits to `paths`. Other files are still searched for callers."""
        self.selected = dict.fromkeys(paths).keys()

    def update_buffers(self, buffers: Iterable[SourceFile]) -> None:
        """Replace the content of files that already have a buffer."""
        for source in buffers:
            if source != (old := self.buffers[source.path]):
                self._trees.pop(old, None)
                self.unreadable.pop(source.path, None)
                self.buffers[source.path] = source

    def reload(self) -> Files:
        """Return the same project with nothing cached."""
        given = [path for path in self.input_paths if path.exists() or path in self.buffers]
        return Files(given, self._extra_paths, self.buffers.values())

    def is_outdated(self) -> bool:
        current = self.reload()
        read = {*self._disk_sources, *self.unreadable} - self.buffers.keys()
        is_edited = (current._read_source(path) != self._disk_sources.get(path) for path in read)
        return current.searchable_paths != self.searchable_paths or any(is_edited)

    def find_changed_imports(self, current: Files) -> Iterator[Path]:
        """Yield each file that an import resolves to in only one of `self` and `current`."""
        for key, old in self._imports.items():
            if (new := current.resolve_import(*key)) != old:
                yield from filter(None, (new, old))

    # File discovery

    @cached_property
    def _inventory(self) -> Inventory:
        return list_project_files(self.roots)

    @cached_property
    def _all_paths(self) -> list[Path]:
        paths = {*self._input_files, *self._extra_paths, *self._inventory.regular}
        return sorted(paths, key=lambda path: path.parts)

    @cached_property
    def python_paths(self) -> frozenset[Path]:
        return frozenset(
            {*self._input_files, *(path for path in self._all_paths if path.suffix == ".py")}
        )

    @cached_property
    def searchable_paths(self) -> frozenset[Path]:
        """Every file whose code may use a name of the project."""
        notebooks = (path for path in self._all_paths if path.suffix == ".ipynb")
        return self.python_paths.union(notebooks, self._inventory.additional)

    @cached_property
    def _searchable_names(self) -> frozenset[str]:
        return frozenset(map(str, self.searchable_paths))

    @cached_property
    def python_names(self) -> frozenset[str]:
        return frozenset(map(str, self.python_paths))

    @cached_property
    def configurations(self) -> list[Path]:
        return [path for path in self._all_paths if path.suffix in CONFIGURATION_SUFFIXES]

    @cached_property
    def import_roots(self) -> list[Path]:
        directories = set(map(os.path.dirname, self.python_names))
        return sorted({self._get_import_root(Path(directory)) for directory in directories})

    def _get_import_root(self, directory: Path) -> Path:
        """Like `find_import_root`, but tests each package directory only once."""
        if directory not in self._import_root_cache:
            is_package = os.path.exists(f"{directory}/__init__.py") and directory.name
            root = self._get_import_root(directory.parent) if is_package else directory
            self._import_root_cache[directory] = root
        return self._import_root_cache[directory]

    def resolve_import(self, importer: Path, dotted: str, level: int) -> Path | None:
        """Return the file that `importer` imports as `dotted`, with `level` leading dots."""
        if not level and dotted.partition(".")[0] in LIBRARIES:
            return None
        if (key := (importer, dotted, level)) not in self._imports:
            self._imports[key] = self._find_import(*key)
        return self._imports[key]

    def _find_import(self, importer: Path, dotted: str, level: int) -> Path | None:
        if level:
            return self._find_module_path(
                importer.parents[min(level, len(importer.parents)) - 1], dotted
            )
        import_root = self._get_import_root(importer.parent)
        for directory in _get_search_path(import_root, *self.roots):
            if path := self._find_module_path(directory, dotted):
                return path
        # Scripts extend sys.path in ways that cannot be analysed, so accept a unique match.
        matches = {
            path
            for directory in self.import_roots
            if (path := self._find_module_path(directory, dotted))
        }
        return matches.pop() if len(matches) == 1 else None

    def _find_module_path(self, directory: Path, dotted: str) -> Path | None:
        base = os.path.join(directory, *filter(None, dotted.split(".")))
        names = [os.path.join(base, "__init__.py"), f"{base}.py"]
        if not self._inventory.link_names.isdisjoint(dotted.split(".")):
            names += map(os.path.realpath, tuple(names))
        return next((Path(name) for name in names if name in self._searchable_names), None)

    # File content

    def get_source(self, path: Path) -> SourceFile | None:
        self.dependencies.read.add(path)
        return self.buffers.get(path) or self._read_source(path)

    def add_absent_file(self, path: Path) -> SourceFile:
        """Let `path`, which a rewrite will create, be read as empty."""
        return self._disk_sources.setdefault(path, AbsentFile(path))

    def _read_source(self, path: Path) -> SourceFile | None:
        if path not in self._disk_sources and path not in self.unreadable:
            try:
                self._disk_sources[path] = get_file_format(path).read(path)
            except UnreadableError as error:
                self.unreadable[path] = error
        return self._disk_sources.get(path)

    def get_tree(self, source: SourceFile) -> SyntaxTree | None:
        self.parsed.add(source.path)
        if source not in self._trees and source.path not in self.unreadable:
            try:
                self._trees[source] = SyntaxTree(source.parse())
            except UnreadableError as error:
                self.unreadable[source.path] = error
            except MemoryError:
                self.unreadable[source.path] = UnreadableError(Place(source.path), OUT_OF_MEMORY)
        return self._trees.get(source)

    def drop_trees(self, paths: Collection[Path], max_size: int) -> None:
        """Evict the trees of `paths`, and any others beyond `max_size` characters of source.

        A tree takes 30 times the memory of its text.
        """
        for source in list(self._trees):
            max_size -= 0 if source.path in paths else len(source.text)
            if source.path in paths or max_size < 0:
                del self._trees[source]
                source.drop_lines()

    def find_matches(self, pattern: str) -> set[Path]:
        """Return the Python files whose text matches `pattern`."""
        self.dependencies.patterns.add(pattern)
        if pattern not in self._matches:
            word = re.match(r"\\b(\w+)\\[bs.]", pattern, re.ASCII)
            is_indexed = word and len(self._matches) >= SEARCHES_WITHOUT_INDEX
            sources = (
                self._word_index.get(word[1].encode(), [])
                if word and is_indexed
                else self._searchable_sources
            )
            self._matches[pattern] = list(find_matching_paths(pattern, sources))
        buffers = (
            source for source in self.buffers.values() if source.path in self.searchable_paths
        )
        return {*self._matches[pattern], *find_matching_paths(pattern, buffers)}

    @cached_property
    def _searchable_sources(self) -> list[SourceFile]:
        return list(
            filter(None, map(self._read_source, self.searchable_paths - self.buffers.keys()))
        )

    @cached_property
    def _word_index(self) -> dict[bytes, list[SourceFile]]:
        index: dict[bytes, list[SourceFile]] = {}
        for source in self._searchable_sources:
            for word in set(source.text.encode("ascii", "replace").translate(WORDS_ONLY).split()):
                index.setdefault(word, []).append(source)
        return index

    def find_unparsed_code(self, *patterns: str) -> Path | None:
        """Return a file with code that has no syntax tree, and that may match all `patterns`.

        A syntax error is known only for the files that were passed to `tree`.
        """
        paths = [*self._partly_parsed, *(p for p in self.unreadable if p in self.searchable_paths)]
        return min(
            (path for path in paths if self.may_match_unparsed(path, *patterns)), default=None
        )

    def may_match_unparsed(self, path: Path, *patterns: str) -> bool:
        text = self._get_unparsed_code(path)
        return text is None or all(any(compile_search(pattern)(text)) for pattern in patterns)

    @cached_property
    def _partly_parsed(self) -> list[Path]:
        sources = (*self._searchable_sources, *self.buffers.values())
        return [source.path for source in sources if source.unparsed_code]

    def _get_unparsed_code(self, path: Path) -> str | None:
        if source := self.buffers.get(path) or self._disk_sources.get(path):
            return source.unparsed_code + (source.text if path in self.unreadable else "")
        if path not in self._unreadable_texts:
            self._unreadable_texts[path] = read_searchable_text(path)
        return self._unreadable_texts[path]

    def find_opaque_mention(self, word: str) -> Path | None:
        """Return a file that contains `word` in configuration, or in code that is not parsed."""
        configurations = (path for path in self.configurations if path not in self.python_paths)
        configuration = next(
            (path for path in configurations if _may_contain_word(path, word)), None
        )
        self.dependencies.words[word] = configuration or self.find_unparsed_code(rf"\b{word}\b")
        return self.dependencies.words[word]


def read_searchable_text(path: Path) -> str | None:
    """Return the ASCII content of `path` in any encoding, or None if it cannot be read."""
    try:
        if path.stat().st_size > MAX_SEARCHABLE_SIZE:
            return None
        return path.read_bytes().replace(b"\0", b"").decode("latin-1")
    except OSError, MemoryError:
        return None


def find_matching_paths(pattern: str, sources: Iterable[SourceFile]) -> Iterator[Path]:
    """Test the literal prefix of `pattern` first, since `in` is up to twice as fast as `re`."""
    match = None if "|" in pattern else LITERAL_PREFIX.match(pattern)
    prefix, search = match[1] if match else "", compile_search(pattern)
    return (source.path for source in sources if prefix in source.text and any(search(source.text)))


@cache
def compile_search(pattern: str) -> Callable[[str], Iterator[re.Match[str]]]:
    """Compile `pattern`.

    A leading word boundary becomes a lookbehind, so that `re` can use its fast search for a literal
    prefix.
    """
    return re.compile(re.sub(r"^\\b(\w+)", r"\1(?<!\\w\1)", pattern)).finditer


@cache
def _get_search_path(import_root: Path, *roots: Path) -> list[Path]:
    parents = [
        directory for directory in import_root.parents if any(map(directory.is_relative_to, roots))
    ]
    return [import_root, *parents, *(root / "src" for root in roots)]


def _may_contain_word(path: Path, word: str) -> bool:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_CONFIGURATION_SIZE)
    except OSError:
        return True
    name = word.encode()
    return name in content and bool(re.search(rb"\b%s\b" % re.escape(name), content))
