"""Diagnostics, hover and code actions. Only a command that the user picks runs project code."""

import asyncio
import codecs
import contextlib
import difflib
import functools
import uuid
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types as lsp
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path
from pygls.workspace import TextDocument

import compilefix
from compilefix import Change, CompilefixError, Lines, Report, Settings
from compilefix.engine.checking import IncrementalChecker
from compilefix.source.discover import find_project_root
from compilefix.source.file import SourceFile, split_lines
from compilefix.validation.cancellation import CancellationToken
from compilefix_cli.formats.entries import Entry, list_entries
from compilefix_cli.lsp_protocol import CancellableCommandProtocol

REWRITE_COMMAND = "compilefix.rewrite"
IDLE_DELAY = 1
"""The idle time, in seconds, after which the other files are compared with the disk."""

server = LanguageServer(
    "compilefix",
    version("compilefix"),
    # pygls also ends lines at form feeds and U+2028 when it applies an incremental change.
    text_document_sync_kind=lsp.TextDocumentSyncKind.Full,
    protocol_cls=CancellableCommandProtocol,
)
_entries_by_uri: dict[str, list[Entry]] = {}
_checker = IncrementalChecker()
_split_lines_cached = functools.lru_cache(1)(split_lines)
_check_lock, _rewrite_lock = asyncio.Lock(), asyncio.Lock()
_shutdown_requested = asyncio.Event()


def serve_stdio() -> int:
    """Serve until `exit` or the end of stdin, and return the exit status that LSP specifies."""
    server.start_io()
    return 0 if _shutdown_requested.is_set() else 1


@server.feature(lsp.SHUTDOWN)
def record_shutdown(_params: None) -> None:
    """pygls then cancels the running commands."""
    _shutdown_requested.set()


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
async def handle_open(params: lsp.DidOpenTextDocumentParams) -> None:
    await _update_diagnostics(params.text_document.uri, params.text_document.version)


@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
async def handle_change(params: lsp.DidChangeTextDocumentParams) -> None:
    await _update_diagnostics(params.text_document.uri, params.text_document.version)


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def handle_close(params: lsp.DidCloseTextDocumentParams) -> None:
    _entries_by_uri.pop(params.text_document.uri, None)
    server.text_document_publish_diagnostics(
        lsp.PublishDiagnosticsParams(params.text_document.uri, [])
    )


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
def get_hover(params: lsp.HoverParams) -> lsp.Hover | None:
    document = server.workspace.get_text_document(params.text_document.uri)
    ranges = (
        (entry, _get_range(document, entry)) for entry in _entries_by_uri.get(document.uri, ())
    )
    overlapping = [
        (entry, span) for entry, span in ranges if span.start <= params.position <= span.end
    ]
    if not overlapping:
        return None
    entry, span = max(overlapping, key=lambda item: item[1].start)
    text = f"{entry.rule}: {entry.text}\n\n{compilefix.rule_named(entry.rule).documentation}"
    return lsp.Hover(lsp.MarkupContent(lsp.MarkupKind.PlainText, text), span)


@server.feature(lsp.TEXT_DOCUMENT_CODE_ACTION)
def list_code_actions(params: lsp.CodeActionParams) -> list[lsp.CodeAction]:
    """Return commands, because editors resolve edits early and run `source` actions on save."""
    document = server.workspace.get_text_document(params.text_document.uri)
    first, last = params.range.start.line + 1, params.range.end.line + 1
    rules = sorted(
        {e.rule for e in _entries_by_uri.get(document.uri, ()) if first <= e.place.line <= last}
    )
    actions = [
        (lsp.CodeActionKind.QuickFix, f"validate and fix {r}", first, last, r) for r in rules
    ]
    if "torch" in document.source:
        file_title = "validate and repair this file"
        line_count = len(_split_lines_cached(document.source))
        actions.append((lsp.CodeActionKind.RefactorRewrite, file_title, 1, line_count, ""))
    requested_kinds = tuple(params.context.only or [""])
    return [
        lsp.CodeAction(
            f"compilefix: {title}",
            kind,
            command=lsp.Command(title, REWRITE_COMMAND, arguments=[document.uri, *rest]),
        )
        for kind, title, *rest in actions
        if kind.startswith(requested_kinds)
    ]


@server.command(REWRITE_COMMAND)
async def run_rewrite(uri: str, first: int, last: int, rule: str) -> None:
    path, buffers = _get_path(uri), _get_buffers()
    try:
        settings = compilefix.load_settings(path, **({"select": [rule]} if rule else {}))
        report = await _validate_rewrites(Lines(path, first, last), settings, buffers)
        if report.changes:
            _require_unchanged(report, buffers)
            await _apply_changes(report)
    except CompilefixError as error:
        _show_message(str(error), lsp.MessageType.Error)
        return
    _show_message(
        _format_summary(report), lsp.MessageType.Info if report.changes else lsp.MessageType.Warning
    )


async def _validate_rewrites(
    lines: Lines, settings: Settings, buffers: dict[Path, bytes]
) -> Report:
    """Run `apply` in a thread. If this task is cancelled, stop that thread and its processes."""
    token = CancellationToken()
    async with _show_progress() as show_progress, _rewrite_lock:

        def report_progress(step: str) -> None:
            token.raise_if_cancelled()
            show_progress(step)

        work = functools.partial(
            compilefix.apply,
            [
                find_project_root(lines.path),
                lines.path,
            ],  # a signature change also edits the callers
            settings,
            write=False,
            buffers=buffers,
            lines=lines,
            progress=report_progress,
        )
        try:
            return await asyncio.to_thread(token.run, work)
        finally:
            token.cancel()


def _require_unchanged(report: Report, validated_buffers: dict[Path, bytes]) -> None:
    """Compare content, since a file can be opened, reopened or saved during the validation."""
    buffers = _get_buffers()
    expected = {path: data for path, data in validated_buffers.items() if path in buffers}
    expected |= {change.path: change.old.encode() for change in report.changes}
    for path, data in expected.items():
        with contextlib.suppress(OSError):
            current = buffers[path] if path in buffers else path.read_bytes()
            if current.removeprefix(codecs.BOM_UTF8) == data.removeprefix(codecs.BOM_UTF8):
                continue
        raise CompilefixError(f"{path.name} changed during the validation, so nothing was edited")


async def _apply_changes(report: Report) -> None:
    documents = _get_open_documents()
    edits = [_create_edit(change, documents.get(change.path)) for change in report.changes]
    params = lsp.ApplyWorkspaceEditParams(lsp.WorkspaceEdit(document_changes=edits), "compilefix")
    try:
        result = await server.workspace_apply_edit_async(params)
    except JsonRpcException as error:
        result = lsp.ApplyWorkspaceEditResult(applied=False, failure_reason=error.message)
    if not result.applied:
        message = f"the editor did not apply the edit: {result.failure_reason or 'no reason given'}"
        if len(edits) > 1:  # a client may keep the edits that came before the failed one
            names = ", ".join(change.path.name for change in report.changes)
            message += f". It may have applied a part, so check {names}"
        raise CompilefixError(message)


async def _update_diagnostics(uri: str, document_version: int) -> None:
    await _publish_diagnostics(uri, document_version)
    await asyncio.sleep(IDLE_DELAY)
    with contextlib.suppress(CompilefixError):  # the next check reports it
        if _is_current(uri, document_version) and await asyncio.to_thread(_checker.detect_changes):
            await _publish_diagnostics(uri, document_version)


async def _publish_diagnostics(uri: str, document_version: int) -> None:
    document = server.workspace.get_text_document(uri)
    try:
        async with _check_lock:
            if not _is_current(uri, document_version):  # the document has changed again
                return
            report = await asyncio.to_thread(_checker, _get_path(uri), _get_buffers())
    except CompilefixError as error:
        server.window_log_message(lsp.LogMessageParams(lsp.MessageType.Error, str(error)))
        return
    if not _is_current(uri, document_version):
        return
    # Syntax errors are frequent during editing, and other tools report them.
    _entries_by_uri[uri] = [entry for entry in list_entries(report) if entry.level == "warning"]
    diagnostics = [
        lsp.Diagnostic(
            _get_range(document, entry),
            entry.message,
            lsp.DiagnosticSeverity.Warning,
            code=entry.rule,
            source="compilefix",
        )
        for entry in _entries_by_uri[uri]
    ]
    server.text_document_publish_diagnostics(
        lsp.PublishDiagnosticsParams(uri, diagnostics, document_version)
    )


def _get_path(uri: str) -> Path:
    return Path(to_fs_path(uri) or "untitled.py").resolve()


def _get_open_documents() -> dict[Path, TextDocument]:
    return {
        _get_path(document.uri): document for document in server.workspace.text_documents.values()
    }


def _get_buffers() -> dict[Path, bytes]:
    return {
        path: SourceFile.encode_buffer(document.source)
        for path, document in _get_open_documents().items()
    }


def _is_current(uri: str, expected_version: int | None) -> bool:
    return server.workspace.get_text_document(uri).version == expected_version


def _get_range(document: TextDocument, entry: Entry) -> lsp.Range:
    """Return the range from `entry` to the end of its line, in the client's position encoding."""
    number = entry.place.line - 1
    line = "".join(_split_lines_cached(document.source)[number : number + 1]).rstrip()
    units = document.position_codec.client_num_units
    start, end = units(line[: entry.place.column - 1]), units(line)
    return lsp.Range(lsp.Position(number, start), lsp.Position(number, end))


def _create_edit(change: Change, document: TextDocument | None) -> lsp.TextDocumentEdit:
    """Replace whole lines of the file's content, which for a notebook is its JSON."""
    old, new = (
        split_lines(file.encode().decode(file.encoding)) for file in (change.old, change.new)
    )

    def get_position(index: int) -> lsp.Position:
        if old and index == len(old) and not old[-1].endswith(("\r", "\n")):
            units = server.workspace.position_codec.client_num_units(old[-1])
            return lsp.Position(index - 1, units)
        return lsp.Position(index, 0)

    edits = [
        lsp.TextEdit(lsp.Range(get_position(start), get_position(end)), "".join(new[i:j]))
        for tag, start, end, i, j in difflib.SequenceMatcher(None, old, new).get_opcodes()
        if tag != "equal"
    ]
    uri, expected_version = (
        (document.uri, document.version) if document else (change.path.as_uri(), None)
    )
    return lsp.TextDocumentEdit(
        lsp.OptionalVersionedTextDocumentIdentifier(uri, expected_version), edits
    )


@contextlib.asynccontextmanager
async def _show_progress() -> AsyncIterator[Callable[[str], None]]:
    """Show a progress indicator whose cancel button cancels the current task."""
    window = server.client_capabilities.window
    if not (window and window.work_done_progress):
        yield lambda _: None
        return
    token, loop, indicator = (
        str(uuid.uuid4()),
        asyncio.get_running_loop(),
        server.work_done_progress,
    )

    def send_report(step: str) -> None:
        if token in indicator.tokens:  # the thread of a cancelled task can report after the end
            indicator.report(token, lsp.WorkDoneProgressReport(message=step))

    def schedule_report(step: str) -> None:
        loop.call_soon_threadsafe(send_report, step)

    task = asyncio.current_task()
    assert task
    await indicator.create_async(token)
    indicator.tokens[token].add_done_callback(lambda _: task.cancel())
    indicator.begin(token, lsp.WorkDoneProgressBegin("compilefix", cancellable=True))
    try:
        yield schedule_report
    finally:
        indicator.end(token, lsp.WorkDoneProgressEnd())


def _format_summary(report: Report) -> str:
    lines = (f"{entry.place}: {entry.text}" for entry in list_entries(report))
    return "\n".join(lines) or "Nothing here blocks capture on your torch."


def _show_message(message: str, kind: lsp.MessageType) -> None:
    server.window_show_message(lsp.ShowMessageParams(kind, message))
