"""The language server through a real client, and the files in editors/ through their commands."""

import ast
import asyncio
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient
from pygls.workspace import TextDocument

from harness import ROOT, make_source

EDITORS = ROOT / "editors"
BIN = Path(sys.executable).parent
SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")


@pytest.fixture(autouse=True)
def tool_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")


class Editor:
    def __init__(self, path):
        self.client, self.uri = LanguageClient("test", "1"), path.as_uri()
        self.document = lsp.TextDocumentIdentifier(self.uri)
        self.diagnostics, self.progress, self.edits, self.messages = asyncio.Queue(), [], [], []
        feature = self.client.feature
        feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: self.diagnostics.put_nowait(p))
        feature(lsp.WINDOW_WORK_DONE_PROGRESS_CREATE)(lambda p: None)
        feature(lsp.PROGRESS)(lambda p: self.progress.append(p.value["kind"]))
        feature(lsp.WINDOW_SHOW_MESSAGE)(lambda p: self.messages.append(p.message))
        feature(lsp.WORKSPACE_APPLY_EDIT)(
            lambda p: self.edits.append(p.edit) or lsp.ApplyWorkspaceEditResult(True)
        )

    @contextlib.asynccontextmanager
    async def start_server(self, command=("compilefix", "lsp")):
        await self.client.start_io(*command)
        window = lsp.WindowClientCapabilities(work_done_progress=True)
        await self.client.initialize_async(
            lsp.InitializeParams(lsp.ClientCapabilities(window=window))
        )
        self.client.initialized(lsp.InitializedParams())
        try:
            yield self
        finally:
            await self.client.shutdown_async(None)
            self.client.exit(None)
            await self.client.stop()

    async def open(self, text):
        item = lsp.TextDocumentItem(self.uri, "python", 1, text)
        self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(item))
        return (await asyncio.wait_for(self.diagnostics.get(), 60)).diagnostics

    async def type(self, text):
        document = lsp.VersionedTextDocumentIdentifier(2, self.uri)
        changes = [lsp.TextDocumentContentChangeWholeDocument(text)]
        self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, changes))
        return (await asyncio.wait_for(self.diagnostics.get(), 60)).diagnostics


def test_the_server_diagnoses_explains_and_repairs_an_unsaved_buffer(project):
    path = project.write("saved = 1\n")
    marker = "def example():\n    open('../ran', 'w')\n"
    text = make_source("return '😀é', nn.Tanh()(x)").replace("def example():\n", marker)

    async def run_session():
        async with Editor(path).start_server() as editor:
            assert not await editor.open("import torch\n")
            [matches] = await editor.type(text)
            assert (matches.code, matches.range.start) == ("module-in-forward", lsp.Position(9, 22))

            request = lsp.HoverParams(editor.document, lsp.Position(9, 23))
            assert (
                "__init__"
                in (await editor.client.text_document_hover_async(request)).contents.value
            )
            editor.client.text_document_did_save(lsp.DidSaveTextDocumentParams(editor.document))
            request = lsp.CodeActionParams(
                editor.document, matches.range, lsp.CodeActionContext([matches])
            )
            fix, _whole_file = await editor.client.text_document_code_action_async(request)
            assert not (project.root.parent / "ran").exists()

            # This client takes any action with a command for a bare one, and makes text of it.
            selected_action = ast.literal_eval(fix.command)
            command = lsp.ExecuteCommandParams(
                selected_action["command"], selected_action["arguments"]
            )
            await asyncio.wait_for(editor.client.workspace_execute_command_async(command), 120)
            return editor

    editor = asyncio.run(run_session())
    [change] = editor.edits[0].document_changes
    buffer = TextDocument(editor.uri, text)
    for edit in reversed(change.edits):
        buffer.apply_change(lsp.TextDocumentContentChangePartial(edit.range, edit.new_text))

    assert change.text_document.version == 2
    assert "return '😀é', self.tanh(x)" in buffer.source
    assert "        self.tanh = nn.Tanh()\n" in buffer.source
    assert (editor.progress[0], editor.progress[-1]) == ("begin", "end")
    assert "validated on cpu" in editor.messages[0]
    assert project.read() == "saved = 1\n"


@pytest.mark.parametrize(
    ("file", "pattern"),
    [("neovim.lua", r"cmd = \{(.*)\}"), ("helix-languages.toml", r"command = (.*\nargs = .*)")],
)
def test_editor_configurations_start_the_server(project, file, pattern):
    command = re.findall(r'"(\w+)"', re.search(pattern, (EDITORS / file).read_text())[1])

    async def run_session():
        async with Editor(project.write(SOFTMAX)).start_server(command) as editor:
            return await editor.open(SOFTMAX)

    assert len(asyncio.run(run_session())) == 1


@pytest.mark.parametrize("task", json.loads((EDITORS / "vscode-tasks.json").read_text())["tasks"])
def test_vscode_tasks(project, task):
    path = project.write(SOFTMAX, "my model.py")
    values = {"${file}": str(path), "${workspaceFolder}": str(project.root)}
    command = [task["command"], *(values.get(part, part) for part in task["args"])]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    pattern = task["problemMatcher"]["pattern"]
    [matches] = re.finditer(pattern["regexp"], output, re.MULTILINE)

    assert (matches[pattern["file"]], matches[pattern["code"]]) == (str(path), "module-in-forward")
    assert "oftmax" in path.read_text().splitlines()[int(matches[pattern["line"]]) - 1]


@pytest.mark.parametrize("tool", list(ElementTree.parse(EDITORS / "pycharm-tools.xml").getroot()))
def test_pycharm_tools(project, tool):
    path = project.write(SOFTMAX, "my model.py")
    options = {option.get("name"): option.get("value") for option in tool.iter("option")}
    macros = {"PyInterpreterDirectory": BIN, "FilePath": path, "FILE_PATH": re.escape(str(path))}
    macros |= {"SelectionStartLine": 10, "SelectionEndLine": 10, "LINE": r"\d+", "COLUMN": r"\d+"}

    def expand_macros(name):
        return re.sub(r"\$(\w+)\$", lambda matches: str(macros[matches[1]]), options[name])

    command = [expand_macros("COMMAND"), *shlex.split(expand_macros("PARAMETERS"))]
    output = subprocess.run(command, capture_output=True, text=True).stdout

    assert "module-in-forward" in re.match(expand_macros("REGEXP"), output)[0]


def test_the_pre_commit_hook(project):
    """Run it as a local hook, which needs no separate environment."""
    project.write(SOFTMAX)
    hook = (
        (ROOT / ".pre-commit-hooks.yaml")
        .read_text()
        .replace("language: python", "language: system")
    )
    indented = "".join(f"  {line}" for line in hook.splitlines(keepends=True))
    project.write(f"repos:\n- repo: local\n  hooks:\n{indented}", ".pre-commit-config.yaml")
    subprocess.run("git init -q && git add .", shell=True, check=True)
    environment = {**os.environ, "PRE_COMMIT_HOME": str(project.root / ".cache")}
    command = [sys.executable, "-m", "pre_commit", "run"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert result.returncode == 1
    assert "model.py:10:16: module-in-forward" in result.stdout
