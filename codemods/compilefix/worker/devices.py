"""Which device the model runs on, and what that means for starting processes."""

from __future__ import annotations

import gc
import importlib.util
import os
import sys

import torch

from compilefix.protocol.jobs import WorkerOptions


def prepare_worker(options: WorkerOptions) -> tuple[str, bool]:
    """Check the device and the targets' packages.

    Return the start method of the jobs' processes, and whether one may perform several jobs.
    """
    if options.exports_onnx:
        _require_onnx_packages()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA would not survive a fork
    if options.device:
        _require_device(options.device)
    on_host = (options.device or "cpu").startswith("cpu") and not torch.cuda.is_available()
    # The tracing ONNX exporter has faults of import order, which a warm process would hide.
    needs_cold = options.exports_onnx and torch.__version__ < "2.9"
    if needs_cold or not (options.may_fork and on_host and sys.platform == "linux"):
        return "spawn", not needs_cold
    _warm_up()
    return "fork", False


def find_accelerator() -> str | None:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def _require_device(device: str) -> None:
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise RuntimeError(f"the device {device} is not available: {cause}") from None


def _require_onnx_packages() -> None:
    required = ["onnx", "onnxruntime"]
    if torch.__version__ >= "2.9":  # the default exporter of older versions is the tracing one
        required.append("onnxscript")
    if missing := [name for name in required if not importlib.util.find_spec(name)]:
        raise RuntimeError(
            f"--target onnx needs packages that {sys.executable} lacks: {', '.join(missing)}. "
            "Install them there, or validate in an interpreter that has them with --python PATH"
            + (" (onnxruntime has no Python 3.15 build)" if sys.version_info[:2] == (3, 15) else "")
        )


def _warm_up() -> None:
    """Pay for torch's lazy imports once, so that no forked job does."""
    gc.disable()

    torch.set_num_threads(1)  # a thread pool does not survive a fork
    gc.set_threshold(50_000, 20, 20)  # tracing makes objects by the million, and keeps them
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    # Fake tensors make a CUDA build report a device. If autograd started only then, it would start
    # a thread for that device, and refuse every backward pass after a fork.
    layer(x).sum().backward()
    try:
        torch.compile(layer, backend="aot_eager")(x).sum().backward()
        torch.export.export(layer, (x,))
        torch._dynamo.reset()
    except Exception:  # an older torch lacks one of these, and the jobs will say so
        pass
    gc.freeze()
    gc.enable()


def get_random_states(device: torch.device) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        module = getattr(torch, device.type)
        states.append(module.get_rng_state(device))
    return states


def is_device_usable(device: torch.device) -> bool:
    """False after a failed device-side assertion, which spoils the whole process."""
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError:
        return False
    return True
