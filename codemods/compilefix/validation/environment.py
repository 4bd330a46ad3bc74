"""The environment variables that the worker and the `--run` command inherit."""

import os

IGNORED_PREFIXES = (
    # Dynamo and export
    "TORCHDYNAMO_",
    "TORCHEXPORT_",
    "TORCH_BISECT_",
    "TORCH_CACHING_PRECOMPILE",
    "TORCH_COMPILE",
    "TORCH_DYNAMO_",
    "TORCH_STRICT_PRECOMPILE",
    "TENSORIFY_PYTHON_SCALARS",
    "UNSAFE_SKIP_FSDP_MODULE_GUARDS",
    # Tracing, AOTAutograd and ONNX
    "AOT_FX_GRAPHS",
    "AOT_PARTITIONER_DEBUG",
    "CPP_FAKETENSOR",
    "FAKE_ALLOW_META",
    "FX_GRAPH_SHOW_",
    "FX_PATCH_GETITEM",
    "PARTITIONER_MEMORY_BUDGET_",
    "PYTORCH_JIT",
    "TORCH_FAKE_TENSOR_",
    "TORCH_ONNX_",
    # Inductor
    "AOTINDUCTOR_",
    "AOT_INDUCTOR_",
    "INDUCTOR_",
    "TORCHINDUCTOR_",
    "TRITON_INTERPRET",
    # Logs, and the text of errors
    "LOG_AUTOTUNE_RESULTS",
    "LOG_TLPARSE",
    "PYTORCH_MATCHER_LOGLEVEL",
    "TORCH_CPP_LOG_LEVEL",
    "TORCH_DTRACE",
    "TORCH_LOGS",
    "TORCH_SHOW_",
    "TORCH_TRACE",
    # Python's assertions, warnings, imports and diagnostics
    "PYTHONDEVMODE",
    "PYTHONINSPECT",
    "PYTHONMALLOCSTATS",
    "PYTHONNODEBUGRANGES",
    "PYTHONOPTIMIZE",
    "PYTHONPROFILEIMPORTTIME",
    "PYTHONTRACEMALLOC",
    "PYTHONVERBOSE",
    "PYTHONWARN",
    "PYTHON_CONTEXT_AWARE_WARNINGS",
    "PYTHON_LAZY_IMPORTS",
    "PYTHON_THREAD_INHERIT_CONTEXT",
)
"""These change what is measured or write files. Those that locate a compiler, a library, a device
or downloaded weights are not among them, nor are the project's own."""
VOLATILE_VARIABLES = frozenset({"_", "COLUMNS", "LINES", "OLDPWD", "PYTEST_CURRENT_TEST", "SHLVL"})
"""A shell or a test runner changes these between commands."""


def describe_environment() -> str:
    """Return the variables on which a worker, and the result of a job, may depend."""
    variables = get_inherited_environment().items()
    return ascii(sorted(item for item in variables if item[0] not in VOLATILE_VARIABLES))


def get_inherited_environment() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(IGNORED_PREFIXES)
    }
