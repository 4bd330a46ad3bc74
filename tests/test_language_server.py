"""Cancellation, exit and edits of the language server, as JSON-RPC messages on its stdio."""

import json
import queue
import re
import subprocess
import sys
import threading

import pytest

from harness import make_source
from processes import BLOCKING_EXAMPLE, wait_for_example, wait_for_exit

TANH = make_source("return nn.Tanh()(x)")
BLOCKING_MODEL = TANH.split("\n\ndef example")[0] + BLOCKING_EXAMPLE
REQUEST_CANCELLED = -32800
FULL_SYNC = 1


class Client:
    def __init__(self, path):
        self.uri, self.received, self._queue = path.as_uri(), [], queue.Queue()
        command = [sys.executable, "-m", "compilefix_cli", "lsp"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        threading.Thread(target=self._read_messages, daemon=True).start()
        capabilities = {"window": {"workDoneProgress": True}}
        self.send(id="initialize", method="initialize", params={"capabilities": capabilities})
        self.capabilities = self.wait_for(id="initialize")["result"]["capabilities"]

    def _read_messages(self):
        while header := self.process.stdout.readline():
            while self.process.stdout.readline().strip():
                pass
            self._queue.put(json.loads(self.process.stdout.read(int(header.split(b":")[1]))))

    def send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def wait_for(self, **fields):
        while True:
            self.received.append(message := self._queue.get(timeout=90))
            if fields.items() <= message.items():
                return message

    def open_document(self, text):
        document = {"uri": self.uri, "languageId": "python", "version": 1, "text": text}
        self.send(method="textDocument/didOpen", params={"textDocument": document})
        return self.wait_for(method="textDocument/publishDiagnostics")["params"]["diagnostics"]

    def request_rewrite(self):
        """Return the request with which the server creates its progress indicator."""
        params = {"command": "compilefix.rewrite", "arguments": [self.uri, 1, 99, ""]}
        self.send(id="rewrite", method="workspace/executeCommand", params=params)
        return self.wait_for(method="window/workDoneProgress/create")

    def start_rewrite(self):
        """Return the progress token."""
        request = self.request_rewrite()
        self.send(id=request["id"], result=None)
        return request["params"]["token"]

    def list_methods(self):
        return [message.get("method") for message in self.received]


@pytest.fixture
def client(project):
    client = Client(project.write(TANH))
    yield client
    client.process.kill()
    client.process.wait()


def disable_validation(project):
    project.write("[tool.compilefix]\nvalidate = false\n", "pyproject.toml")


def apply_edits(text, edits):
    """Apply `edits` as LSP specifies: only CR and LF end a line, and columns count UTF-16 units."""
    data = text.encode("utf-16-le")
    ends = (match.end() for match in re.finditer(r"\r\n|\r|\n", text))
    line_offsets = [0, *(len(text[:end].encode("utf-16-le")) for end in ends)]
    for edit in reversed(edits):
        start, end = (
            line_offsets[position["line"]] + 2 * position["character"]
            for position in (edit["range"]["start"], edit["range"]["end"])
        )
        data = data[:start] + edit["newText"].encode("utf-16-le") + data[end:]
    return data.decode("utf-16-le")


@pytest.mark.parametrize("method", ["$/cancelRequest", "window/workDoneProgress/cancel"])
def test_cancelling_stops_the_validation_and_edits_nothing(project, client, method):
    client.open_document(BLOCKING_MODEL)
    token = client.start_rewrite()
    assert client.wait_for(method="$/progress")["params"]["value"]["cancellable"]
    processes = wait_for_example(client.process.pid)
    params = {"id": "rewrite"} if method == "$/cancelRequest" else {"token": token}
    client.send(method=method, params=params)

    assert client.wait_for(id="rewrite")["error"]["code"] == REQUEST_CANCELLED
    wait_for_exit(processes)
    disable_validation(project)
    client.start_rewrite()
    assert "workspace/applyEdit" not in client.list_methods()
    assert client.wait_for(method="workspace/applyEdit")  # the server still takes commands


@pytest.mark.parametrize(("methods", "expected_status"), [(["shutdown", "exit"], 0), ([], 1)])
def test_the_server_and_its_worker_end_during_a_validation(client, methods, expected_status):
    client.open_document(BLOCKING_MODEL)
    client.start_rewrite()
    processes = wait_for_example(client.process.pid)
    if methods:
        client.send(id="shutdown", method="shutdown")
        client.wait_for(id="shutdown")
        client.send(method="exit")
    else:
        client.process.stdin.close()

    assert client.process.wait(30) == expected_status
    wait_for_exit(processes)


def test_positions_and_edits_with_unusual_line_separators(project, client):
    disable_validation(project)
    text = make_source("return '😀', nn.Tanh()(x)", top="# a\u2028b\x85c").split(
        "\n\n\ndef example"
    )[0]
    text = "\f\n" + text.replace("'😀'", "'😀\u2028\f'").replace("\n", "\r\n")
    [diagnostic] = client.open_document(text)
    client.start_rewrite()
    [change] = client.wait_for(method="workspace/applyEdit")["params"]["edit"]["documentChanges"]
    replaced = apply_edits(text, [{"range": diagnostic["range"], "newText": "self.tanh(x)"}])
    init = "super().__init__()\r\n"

    assert client.capabilities["textDocumentSync"]["change"] == FULL_SYNC
    assert replaced == text.replace("nn.Tanh()(x)", "self.tanh(x)")
    assert apply_edits(text, change["edits"]) == replaced.replace(
        init, f"{init}        self.tanh = nn.Tanh()\r\n"
    )


@pytest.mark.parametrize(
    "response",
    [
        {"result": {"applied": False, "failureReason": "read-only"}},
        {"error": {"code": -32603, "message": "read-only"}},
    ],
)
def test_a_refused_edit_is_reported_as_an_error(project, client, response):
    disable_validation(project)
    client.open_document(TANH)
    client.start_rewrite()
    client.send(id=client.wait_for(method="workspace/applyEdit")["id"], **response)
    message = client.wait_for(method="window/showMessage")["params"]
    client.wait_for(id="rewrite")

    assert message == {"type": 1, "message": "the editor did not apply the edit: read-only"}
    assert client.list_methods().count("window/showMessage") == 1


def test_a_document_that_was_opened_with_other_text_is_not_edited(project, client):
    disable_validation(project)
    request = client.request_rewrite()
    client.open_document(f"# unsaved\n{TANH}")
    client.send(id=request["id"], result=None)

    assert "changed during" in client.wait_for(method="window/showMessage")["params"]["message"]
    assert "workspace/applyEdit" not in client.list_methods()
