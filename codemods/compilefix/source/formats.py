"""Selects the file format by suffix."""

from pathlib import Path

from compilefix.source.file import SourceFile
from compilefix.source.notebook import Notebook

SUFFIXES = (".py", ".ipynb")


def get_file_format(path: Path) -> type[SourceFile]:
    return Notebook if path.suffix == ".ipynb" else SourceFile
