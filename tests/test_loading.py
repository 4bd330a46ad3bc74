"""Importing the project in the worker: packages, file names and recent syntax."""

import sys

import pytest

from harness import HEADER, make_source

QUICK = {"targets": ["export"], "select": ["module-in-forward"]}
SOFTMAX = "return nn.Softmax(dim=-1)(x)"


def remove_example(text):
    return text.partition("\n\ndef example")[0]


@pytest.mark.parametrize(
    ("name", "top", "others"),
    [
        ("models/net.py", "from .sizes import WIDTH", {"models/sizes.py": "WIDTH = 4"}),
        ("src/a/b/net.py", "from ..sizes import WIDTH", {"src/a/sizes.py": "WIDTH = 4"}),
        (
            "a/b/net.py",
            "from .sizes import WIDTH",
            {
                "a/b/__init__.py": "",
                "a/b/sizes.py": "from ..base import WIDTH",
                "a/base.py": "WIDTH = 4",
            },
        ),
        (
            "a/b/net.py",
            "from .sizes import WIDTH",
            {"a/__init__.py": "", "a/b/sizes.py": "from a import *\nWIDTH = 4"},
        ),
        ("resnet_v1.5.py", "WIDTH = 4", {}),
        (
            "zoo/resnet_v1.5.py",
            "from .sizes import WIDTH",
            {"zoo/__init__.py": "", "zoo/sizes.py": "WIDTH = 4"},
        ),
        (
            "v1.0/net.py",
            "from .sizes import WIDTH",
            {"v1.0/__init__.py": "", "v1.0/sizes.py": "WIDTH = 4"},
        ),
    ],
)
def test_namespace_packages_and_dotted_file_names_are_imported(project, name, top, others):
    for other, text in {"pyproject.toml": "", **others}.items():
        project.write(text, other)
    project.write(remove_example(make_source(f"{SOFTMAX} * WIDTH", top=top)), name)
    report = project.apply(**QUICK)

    assert not report.unguessed
    assert "self.softmax(x)" in project.read(name)


ANNOTATED = f"""from typing import TYPE_CHECKING
{HEADER}
if TYPE_CHECKING:
    from torch import Tensor
    from missing import Options


class Net(nn.Module):
    def __init__(self, options: Options | None = None):
        super().__init__()

    @torch.enable_grad()
    def forward(self, parts: list[Tensor], *, options: Options.Call = None) -> Tensor:
        return nn.Softmax(dim=-1)(torch.cat(parts))
"""


@pytest.mark.parametrize("source", ["guess", "example", "command"])
def test_annotations_may_name_type_checking_imports(project, source):
    endings = {
        "guess": "",
        "example": "def example():\n    return Net(), ([torch.ones(2, 4)],), {}\n",
        "command": "Net()([torch.ones(2, 4)])\n",
    }
    settings = {"run": f"{sys.executable} model.py"} if source == "command" else {}

    assert "self.softmax" in project.rewrite(ANNOTATED + endings[source], **QUICK, **settings)


def test_instrumentation_preserves_recent_syntax(project):
    forward = f"""
    width = 3
    template = t"a {{width!r:>{{width}}}} b {{x.ndim}}"
    assert template.strings == ("a ", " b ", "") and template.values == (3, 2)
    assert template.interpolations[0].expression == "width"
    assert template.interpolations[0].format_spec == ">3"
    type Pair[T: Undefined = int] = tuple[T, T]
    def identity[T](value: T) -> Undefined:
        return value
    match {{"axis": -1, "rest": [x]}}:
        case {{"axis": -1 | 1, "rest": [torch.Tensor(dtype=torch.float16), *_]}} if width:
            width = 4
    try:
        int("a")
    except* (ValueError, KeyError):
        x = identity(x)
    {SOFTMAX}
    """

    assert "self.softmax" in project.rewrite(make_source(forward), **QUICK)


def test_onnx_target_without_its_packages_is_an_error(project, monkeypatch):
    project.write(make_source(SOFTMAX))
    project.write("import sys\nsys.modules['onnxruntime'] = None\n", ".site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(project.root / ".site"))
    result = project.run("apply", ".", "--target=onnx")

    assert result.returncode == 2
    assert "onnxruntime" in result.stderr
    assert "--python" in result.stderr
