"""Runs a model under torch.compile, torch.export and ONNX export."""
