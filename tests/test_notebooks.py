import json
import textwrap

import pytest

from harness import make_source

NET = """class Net(nn.Module):
    def forward(self, x):
        return nn.Dropout(0.5)(x)  # é"""


def create_notebook(imports, net, newline="\n", **layout):
    def create_cell(source, kind="code"):
        executed = {
            "execution_count": 7,
            "outputs": [{"output_type": "stream", "text": ['"source": 1']}],
        }
        lines = source.splitlines(keepends=True)
        return {"cell_type": kind, "metadata": {"source": "x"}, **executed, "source": lines}

    cells = [
        create_cell("# A `nn.Dropout()(x)` model", "markdown"),
        create_cell(f"%load_ext autoreload\n{imports}\nfiles = !ls"),
        create_cell("%%bash\nexit 1"),
        create_cell(net),
        create_cell("open('trained', 'w').write('x')\n"),
    ]
    text = json.dumps({"cells": cells, "metadata": {"lr": 1e-05}, "nbformat": 4}, **layout)
    return (text + "\n").replace("\n", newline).encode()


def test_check_names_the_cell(project):
    project.write(create_notebook("import torch\nfrom torch import nn", NET), "net.ipynb")

    assert project.run("check").stdout.startswith("net.ipynb:cell 4:3:16: module-in-forward")


@pytest.mark.parametrize(
    "layout",
    [{"indent": 1, "ensure_ascii": False}, {"indent": 2, "newline": "\r\n"}, {"separators": ",:"}],
    ids=["jupyter", "windows", "compact"],
)
def test_apply_changes_only_the_source_of_cells(project, layout):
    path = project.write(
        create_notebook("import torch\nfrom torch import nn", NET, **layout), "net.ipynb"
    )
    report = project.apply(targets=["export"])

    imports = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"
    net = NET.replace("nn.Dropout(0.5)(x)", "F.dropout(x, p=0.5, training=True)")
    assert path.read_bytes() == create_notebook(imports, net, **layout)
    assert report.rewrites[0].evidence
    assert not (project.root / "trained").exists()


@pytest.mark.parametrize(
    "first_line",
    [
        "pip install torch",
        "!pip install torch \\\n    einops",
        "%pip install 'torch>=2' \\\n  einops \\\n  timm",
        "!echo it's (\nremainder = (7\n% 2)",
        "if True:\n    cd ..",
        "nn.Linear??",
    ],
)
@pytest.mark.parametrize("indent", ["", "  "])
def test_ipython_syntax_is_read_and_preserved(project, first_line, indent):
    def serialize_notebook(code):
        source = textwrap.indent(f"{first_line}\n{code}", indent).splitlines(keepends=True)
        return json.dumps({"cells": [{"cell_type": "code", "source": source}]}, indent=1)

    project.write(serialize_notebook(make_source("return nn.Tanh()(x)")), "net.ipynb")

    assert not project.apply(validate=False).problems
    expected = make_source("return self.tanh(x)", "self.tanh = nn.Tanh()")
    assert project.read("net.ipynb") == serialize_notebook(expected)


def test_a_corrupt_notebook_is_reported(project):
    project.write('{"cells": [', "net.ipynb")

    assert "is not a notebook" in project.check().problems[0].cause
