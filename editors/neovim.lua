-- Neovim 0.11 or newer. Pick a repair with vim.lsp.buf.code_action(), by default `gra`.
vim.lsp.config("compilefix", {
  cmd = { "compilefix", "lsp" },
  filetypes = { "python" },
  root_markers = { "pyproject.toml", ".git" },
})
vim.lsp.enable("compilefix")
