"""Makes `$/cancelRequest` reach the handler of a command."""

from typing import Any

from lsprotocol import types as lsp
from pygls.protocol import LanguageServerProtocol, lsp_method


class CancellableCommandProtocol(LanguageServerProtocol):
    """pygls runs a command in a second task, which goes on when the request is cancelled."""

    @lsp_method(lsp.WORKSPACE_EXECUTE_COMMAND)
    async def lsp_workspace__execute_command(self, params: lsp.ExecuteCommandParams) -> Any:  # type: ignore[override]
        handler, args, kwargs = next(super().lsp_workspace__execute_command(params))
        return await handler(*args, **kwargs)
