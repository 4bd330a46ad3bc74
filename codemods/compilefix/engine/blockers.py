"""Converts the blockers that torch reports to findings, each with a cause and advice."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from compilefix.project.project import Project
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.report import BLOCKER, Finding
from compilefix.source.file import Place

EXPLANATIONS = {
    BlockerKind.ASSERTION: (
        "Python asserts on a tensor's value",
        "use torch._assert_async, or check the input before the call",
    ),
    BlockerKind.AUTOGRAD_CALL: (
        "torch.autograd.grad is called during the call",
        "use torch.func.grad, or compile the parts around it",
    ),
    BlockerKind.BUFFER_VIEW: (
        "a buffer is set to a view of itself, which export turns into a write in place",
        "keep the view in a local variable, or clone it",
    ),
    BlockerKind.CLOCK: (
        "the clock is read during the call",
        "time the whole call from outside, or use torch.profiler",
    ),
    BlockerKind.CONTEXT_MANAGER: (
        "a context manager that Dynamo cannot trace is entered",
        "look the value up before the call, and pass it in",
    ),
    BlockerKind.CRASH: (
        "the process died or hung while capturing",
        "capture the model manually to see its last output, or raise --timeout",
    ),
    BlockerKind.DATA_DEPENDENT_BRANCH: (
        "Python branches on a tensor's value",
        "use torch.where if both sides are safe to run, or else torch.cond",
    ),
    BlockerKind.DATA_DEPENDENT_SHAPE: (
        "the shape of a result depends on a tensor's values",
        "keep the shape fixed with a mask and torch.where, or compile with fullgraph=True",
    ),
    BlockerKind.DATA_DEPENDENT_VALUE: (
        "Python code depends on a tensor's value",
        "keep the value in a tensor, or state what is known of it with torch._check",
    ),
    BlockerKind.DEVICE_ARGUMENT: (
        "a torch.device or dtype is an argument of forward",
        "take it from an input, as x.device or x.dtype, or store it on the module",
    ),
    BlockerKind.EXCEPTION: (
        "the code raises while Dynamo traces it, maybe in an autograd function's backward",
        'run torch.compile(model, fullgraph=True, backend="eager") to see the exception',
    ),
    BlockerKind.FAKE_CONSTANT: (
        "a tensor bypasses export's tracing, as by .data or Variable, or persists between calls",
        "use .detach() for .data, and register tensors that the module keeps as buffers",
    ),
    BlockerKind.GENERATOR: (
        "a generator is half consumed where the graph breaks",
        "repair the break inside it, or use a list",
    ),
    BlockerKind.IMPORT_FAILURE: (
        "an import fails during the call",
        "try the import at the top of the file",
    ),
    BlockerKind.INDUCTOR_FAILURE: (
        "the graph is captured, but Inductor cannot compile or run it",
        "keep sizes that come from the data out of that graph, or compile without fullgraph=True",
    ),
    BlockerKind.INTEGER_GUARD: (
        "a Python integer that changes on each call forces a recompile",
        "keep the counter in a tensor",
    ),
    BlockerKind.LEAKED_FAKE_TENSOR: (
        "an object keeps a tensor from the call, so the model holds a fake tensor after export",
        "build the tensor in __init__, or export a copy of the model",
    ),
    BlockerKind.MEMORY_ACCESS: (
        "the memory of a tensor is read directly, as by data_ptr() or a legacy constructor",
        "skip that while torch.compiler.is_compiling(), or use torch operations",
    ),
    BlockerKind.MESSAGE: (
        "a message is written during the call",
        "write it before or after the call",
    ),
    BlockerKind.METADATA_MUTATION: (
        "a tensor's metadata is changed in place",
        "make a new tensor instead",
    ),
    BlockerKind.MISSING_ATTRIBUTE: (
        "the code raises while Dynamo traces it, as an attribute is missing",
        "set the attribute in __init__, and outside checkpoint or another nested region",
    ),
    BlockerKind.MODULE_CONSTRUCTION: (
        "a module, or another object that Dynamo cannot copy, is built during the call",
        "build it once, in __init__",
    ),
    BlockerKind.NEW_LEAF: (
        "a parameter or a leaf that requires gradients is made during the call",
        "make it in __init__, or before the call",
    ),
    BlockerKind.NON_TENSOR_RESULT: (
        "a torch function returns a Python value that Dynamo cannot put in a graph",
        "call it in __init__ and keep the result",
    ),
    BlockerKind.NUMPY: (
        "numpy is used in a way that cannot be traced",
        "use the torch function that does the same, in the same precision",
    ),
    BlockerKind.PLACEHOLDER_VALUE: (
        "Python code uses a value that Dynamo only has a placeholder for, such as a random draw",
        "compute the value before the call, and pass it in",
    ),
    BlockerKind.RECOMPILATION: (
        "a Python value that changes on each call forces a recompile",
        "keep counters in tensors; TORCH_LOGS=recompiles names the value",
    ),
    BlockerKind.RECURRENT_LAYER: (
        "Dynamo does not trace recurrent layers by default",
        "compile the parts around the layer, or try torch._dynamo.config.allow_rnn = True",
    ),
    BlockerKind.SCALAR_CONVERSION: (
        "the value of a tensor, or of a numpy number, becomes a Python number",
        "keep the value in a tensor, or keep sizes as Python numbers from the start",
    ),
    BlockerKind.SHAPE_COMPARISON: (
        "shapes are compared whose sizes come from a tensor's values",
        "keep those sizes fixed, or compare them with torch._check",
    ),
    BlockerKind.SIDE_EFFECT: (
        "Python state is changed inside checkpoint or another nested region",
        "return the value from the region and store it outside",
    ),
    BlockerKind.SIGNATURE_MISMATCH: (
        "a call does not fit its function, as Dynamo sees it",
        "make the forward and backward of an autograd function static methods",
    ),
    BlockerKind.SKIPPED_FUNCTION: (
        "a function that Dynamo does not trace is called, such as a warning or a C extension",
        "move the call out of forward, or wrap a tensor operation with torch.library.custom_op",
    ),
    BlockerKind.SPARSE_TENSOR: (
        "a sparse tensor is used",
        "use index_add or scatter_add on dense tensors, or compile the parts around it",
    ),
    BlockerKind.TEMPLATE_STRING: (
        "a template string is evaluated during the call",
        "build it before the call, or use an f-string",
    ),
    BlockerKind.UNKNOWN: (
        "torch cannot trace this",
        "move it out of the call, or write it with torch operations",
    ),
    BlockerKind.UNPACKING: (
        "a value is unpacked that torch cannot split while tracing",
        "pass its parts separately, or index it",
    ),
    BlockerKind.UNSUPPORTED_TYPE: (
        "export does not know a type among the inputs or results",
        "use tensors, numbers, lists and dicts, or register the type as a pytree",
    ),
    BlockerKind.UNTRACKED_ITERATOR: (
        "a loop or comprehension iterates over values that Dynamo cannot track after another break",
        "repair the other breaks first; this one is often a consequence of them",
    ),
}
"""The cause of each kind, and the next step."""


def explain_blockers(
    blockers: Iterable[Blocker], project: Project, fallback: Place
) -> Iterator[Finding]:
    """Yield one finding per line. A blocker with no frame in `project` is put at `fallback`."""
    by_location: dict[Place, list[Blocker]] = {}
    for blocker in blockers:
        # That is how fullgraph=True reports the recompiles which the default mode has named.
        if blocker.kind is not BlockerKind.RECOMPILE_LIMIT:
            by_location.setdefault(_locate_blocker(blocker, project) or fallback, []).append(
                blocker
            )
    for location, group in by_location.items():
        cause, advice = EXPLANATIONS[group[0].kind]
        targets = " and ".join(dict.fromkeys(blocker.target for blocker in group))
        message = f"{cause}, which blocks {targets} (torch: {group[0].cause})"
        yield Finding(location, BLOCKER, message, advice, "no rule has a safe rewrite for it")


def _locate_blocker(blocker: Blocker, project: Project) -> Place | None:
    frame = blocker.stack[-1] if blocker.stack else None
    source = frame and project.get_source(Path(frame.path))
    return source.get_line_start(frame.line) if frame and source else None
