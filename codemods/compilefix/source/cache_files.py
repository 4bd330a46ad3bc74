"""Reads and writes cache files, with a checksum that covers the program version."""

import functools
import hashlib
import os
import sys
import time
from pathlib import Path

from compilefix.source.discover import walk_files

MAX_AGE = 30 * 24 * 3600


def get_cache_path(key: object, suffix: str) -> Path:
    directory = os.environ.get("COMPILEFIX_CACHE_DIR") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "compilefix"
    )
    return Path(directory, hash_text(ascii(key)) + suffix)


def write_cache_file(path: Path, context: str, content: bytes) -> None:
    """Write `content` to `path`. A failed or concurrent write only invalidates the checksum."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(b"%s\n%s" % (_compute_checksum(context, content), content))
        for other in path.parent.glob(f"*{path.suffix}"):
            if other.stat().st_mtime < time.time() - MAX_AGE:
                other.unlink()
    except OSError:
        return


def read_cache_file(path: Path, context: str) -> bytes | None:
    """Return the content of `path` if its checksum matches `context` and the program version."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == _compute_checksum(context, content) else None


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _compute_checksum(context: str, content: bytes) -> bytes:
    prefix = hash_text(_describe_program() + context).encode()
    return hashlib.sha256(prefix + content).hexdigest().encode()


@functools.cache
def _describe_program() -> str:
    """Return a key that changes with the Python version and with any file of compilefix."""
    file_stats = (
        (str(file), file.stat()) for file in walk_files(Path(__file__).parents[1], (".py",))
    )
    return ascii(
        (
            sys.version,
            sorted((name, s.st_size, s.st_ctime_ns, s.st_mtime_ns) for name, s in file_stats),
        )
    )
