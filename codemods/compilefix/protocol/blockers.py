"""What keeps a target from capturing a model whole."""

from dataclasses import dataclass
from enum import Enum, auto


class BlockerKind(Enum):
    """The worker classifies each message of torch once. The host reads only the kind."""

    ASSERTION = auto()
    AUTOGRAD_CALL = auto()
    BUFFER_VIEW = auto()
    CLOCK = auto()
    CONTEXT_MANAGER = auto()
    CRASH = auto()
    DATA_DEPENDENT_BRANCH = auto()
    DATA_DEPENDENT_SHAPE = auto()
    DATA_DEPENDENT_VALUE = auto()
    DEVICE_ARGUMENT = auto()
    EXCEPTION = auto()
    FAKE_CONSTANT = auto()
    GENERATOR = auto()
    IMPORT_FAILURE = auto()
    INDUCTOR_FAILURE = auto()
    INTEGER_GUARD = auto()
    LEAKED_FAKE_TENSOR = auto()
    MEMORY_ACCESS = auto()
    MESSAGE = auto()
    METADATA_MUTATION = auto()
    MISSING_ATTRIBUTE = auto()
    MODULE_CONSTRUCTION = auto()
    NEW_LEAF = auto()
    NON_TENSOR_RESULT = auto()
    NUMPY = auto()
    PLACEHOLDER_VALUE = auto()
    RECOMPILATION = auto()
    RECOMPILE_LIMIT = auto()
    RECURRENT_LAYER = auto()
    SCALAR_CONVERSION = auto()
    SHAPE_COMPARISON = auto()
    SIDE_EFFECT = auto()
    SIGNATURE_MISMATCH = auto()
    SKIPPED_FUNCTION = auto()
    SPARSE_TENSOR = auto()
    TEMPLATE_STRING = auto()
    UNKNOWN = auto()
    UNPACKING = auto()
    UNSUPPORTED_TYPE = auto()
    UNTRACKED_ITERATOR = auto()

    @property
    def reads_values(self) -> bool:
        """Whether Python code needs the value of a tensor."""
        return self in (
            BlockerKind.DATA_DEPENDENT_BRANCH,
            BlockerKind.DATA_DEPENDENT_VALUE,
            BlockerKind.SCALAR_CONVERSION,
        )


@dataclass(frozen=True)
class Frame:
    path: str
    line: int


@dataclass(frozen=True)
class Blocker:
    target: str
    kind: BlockerKind
    cause: str
    """The headline of torch's message, for display."""
    stack: tuple[Frame, ...]
    """The project's frames, outermost first. Without any, the model's `forward`."""
    names: frozenset[str] = frozenset()
    """The identifiers in `cause`, among them the class or attribute that torch objects to."""
