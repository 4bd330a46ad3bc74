"""Small projects on disk, and the real product run on them."""

import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import torch

import compilefix
from compilefix.rules import RUNTIME_ONLY_RULES

ROOT = Path(__file__).parents[1]
HEADER = "import torch\nfrom torch import nn\n"


def make_source(
    forward, init="", *, top="", params="x", inputs="torch.randn(2, 4)", base="nn.Module"
):
    """Return a file with the module `Net` and an `example()`. `init=None` omits `__init__`."""

    def indent_block(code, depth):
        return textwrap.indent(textwrap.dedent(code).strip("\n").rstrip(), "    " * depth) + "\n"

    text = HEADER + (indent_block(top, 0) if top else "") + f"\n\nclass Net({base}):\n"
    if init is not None:
        text += "    def __init__(self):\n        super().__init__()\n"
        text += (indent_block(init, 2) if init else "") + "\n"
    text += f"    def forward(self, {params}):\n{indent_block(forward, 2)}"
    return text + f"\n\ndef example():\n    return Net(), ({inputs},), {{}}\n"


class Sandbox:
    last_written = None
    """The text that a test last gave model.py."""

    def __init__(self, root):
        self.root = root

    def write(self, text, name="model.py"):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        path.write_bytes(data)
        if name == "model.py":
            Sandbox.last_written = data.decode(errors="replace")
        return path

    def read(self, name="model.py"):
        return (self.root / name).read_text()

    def check(self, text=None, **settings):
        if text:
            self.write(text)
        return compilefix.check(["."], compilefix.Settings(**settings))

    def apply(self, text=None, **settings):
        if text:
            self.write(text)
        # Inductor takes seconds for each model. The rules' examples and test_deployment.py use it.
        return compilefix.apply(["."], compilefix.Settings(**{"backend": "aot_eager", **settings}))

    def verify(self, old, new, **settings):
        """Compare two texts of model.py. Only export is measured, unless `targets` says more."""
        self.write(old, "old/model.py")
        self.write(new, "new/model.py")
        defaults = {"targets": ["export"], "backend": "aot_eager"}
        return compilefix.verify("old", "new", compilefix.Settings(**defaults | settings))

    def commit(self):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Save"]):
            subprocess.run(["git", *command], cwd=self.root, check=True, capture_output=True)

    def rewrite(self, text, **settings):
        """Return the file after a validated run that must rewrite it and leave nothing to redo."""
        report = self.apply(text, **settings)
        assert not report.problems
        assert report.rewrites, report.findings
        assert settings.get("validate") is False or all(r.evidence for r in report.rewrites)
        operation = {rewrite.rule for rewrite in report.rewrites} - {
            f.rule for f in report.findings
        }
        assert not operation & {finding.rule for finding in self.check().findings}
        if operation & RUNTIME_ONLY_RULES:  # `check` does not find these at all
            assert not operation & {rewrite.rule for rewrite in self.apply(**settings).rewrites}
        return self.read()

    def repair(self, text, **settings):
        """Return the file after a validated run that must make a blocked model capture whole."""
        report = self.apply(text, **settings)
        assert not report.problems
        [captured] = report.models
        assert not all(captured.before.works.values())
        assert all(captured.after.works.values()), report.findings
        return self.read()

    def get_decline_reasons(self, text, **settings):
        """Return the reasons of a run that must leave the file unchanged."""
        before = self.write(text).read_bytes()
        report = self.apply(**settings)
        assert not report.problems
        assert (self.root / "model.py").read_bytes() == before
        return "\n".join(finding.why_left for finding in report.findings)

    def run(self, *arguments, **options):
        """Run the command line in a subprocess."""
        command = [sys.executable, "-m", "compilefix_cli", *map(str, arguments)]
        options = {"text": True, **options}
        return subprocess.run(command, cwd=self.root, capture_output=True, **options)


def load_module(text=None, name="rewritten"):
    """Execute `text`, by default that of model.py, as a new module."""
    module = types.ModuleType(name)
    exec(Path("model.py").read_text() if text is None else text, vars(module))
    return module


def force_captured_side(text):
    """Return `text` with each test of the mode replaced by True."""
    forced = re.sub(r"torch\.compiler\.is_(dynamo_)?compiling\(\)", "True", text)
    assert "compiling" not in re.sub(r"#.*", "", forced), "the mode is tested in another spelling"
    return forced


def create_captured_model():
    """Return a new `Net` that takes the side for captured runs, without being compiled."""
    text = Path("model.py").read_text()
    assert text != Sandbox.last_written, "model.py was not rewritten"
    return load_module(force_captured_side(text)).Net()


def compile_model(net, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(net, backend=backend, **options)


def contains_code(text, code):
    """Return whether `code` is in `text`, ignoring whitespace and trailing commas."""

    def remove_whitespace(source):
        return re.sub(r",([)\]])", r"\1", re.sub(r"\s+", "", source))

    return remove_whitespace(code) in remove_whitespace(text)


def assert_same_results(old_text, new_text, arguments, configure=lambda net: None):
    """Compare the original in eager mode with the rewrite in eager and compiled mode."""
    results = []
    for text, wrap in [(old_text, None), (new_text, None), (new_text, compile_model)]:
        torch.manual_seed(0)
        net = load_module(text).Net()
        configure(net)
        results.append((wrap(net) if wrap else net)(*arguments))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], equal_nan=True)
