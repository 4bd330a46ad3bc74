- id: compilefix
  name: compilefix check
  description: Lists what keeps torch.compile and export from capturing a model. Runs no project code.
  entry: compilefix check --output-format concise
  language: python
  types_or: [python, jupyter]
  require_serial: true
