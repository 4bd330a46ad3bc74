"""Removing an import whose last use a rewrite deleted leaves the file's layout intact."""

from pathlib import Path

import pytest

from compilefix.editing.splice import get_editor
from compilefix.editing.unused_imports import remove_unused_imports
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.source.file import SourceFile


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("import copy\n\nimport torch\n", "import torch\n"),
        ("import copy\n\nimport math\n\nimport torch\n", "import torch\n"),
        ("import copy\nimport os\n\nimport torch\n", "import os\n\nimport torch\n"),
        ("import os\nimport copy\n\nimport torch\n", "import os\n\nimport torch\n"),
        ("# Licence\n\nimport copy\nimport math\n\nimport os\n", "# Licence\n\nimport os\n"),
        ("import torch\n\nimport copy\n\n\n", "import torch\n\n\n"),
        ("import torch\n\n\nimport copy\n\n", "import torch\n\n\n"),
        ("import copy  # note\n\nimport torch\n", "# note\n\nimport torch\n"),
    ],
)
def test_no_redundant_blank_line_remains(project, header, expected, newline):
    header, expected = (text.replace("\n", newline) for text in (header, expected))
    path = Path(project.write(header + "value = copy, math")).resolve()
    old = Project(Files([path]))
    new = Project(old.files, {path: SourceFile(path, header + "value = 1")})

    edits = remove_unused_imports(old.get_module(path), new.get_module(path))

    assert get_editor(new, path).apply(edits).text == expected + "value = 1"
