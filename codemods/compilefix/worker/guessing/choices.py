"""What an argument may be, most likely first, going by its annotation, its name and the project."""

from __future__ import annotations

import ast
import contextlib
import enum
import inspect
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.examples.signatures import get_signature
from compilefix.worker.guessing.forms import BATCH, WIDTH, Built, Form, Guess, Key, TensorForm

MAX_DEPTH = 4
W = str(WIDTH)
NUMBERS = (W, "2", "1", "3", "4", "8", "32", "64")
MODULES = ("torch.nn.Identity()", f"torch.nn.Linear({W}, {W})", "torch.nn.Identity")
SEQUENCES = tuple(
    f"[{', '.join([size] * length)}]" for length in (2, 4, 3, 1, 5) for size in (W, "1", "2")
)
FALLBACK_FORMS: tuple[Form, ...] = (
    *(W, SEQUENCES[0], "2", "64", *MODULES, Built("Fields"), "None", "0.5", "1", "True"),
    *(TensorForm((WIDTH,)), "[torch.nn.Identity(), torch.nn.Identity()]"),
)
INPUTS: tuple[Form, ...] = (
    *(TensorForm(), TensorForm((BATCH, WIDTH, WIDTH, WIDTH)), TensorForm(count=2)),
    *(W, "2", "None", f"({W}, {W})", "False", "0.5", MODULES[0], "{}"),
)
# The first pattern that matches a name says what to try first.
SETTINGS: tuple[tuple[str, Form], ...] = (
    (r"^(is|use|has|with|do|enable|no)_|bias$|inplace|affine|causal|pretrained|verbose", "False"),
    (r"(cfg|config|conf|args|opts?|options|params|hparams|hps?)$", Built("Fields")),
    (r"(^|_)(dim|ch|chs|chans|channels|features)(_|$)", W),
    (r"eps", "1e-5"),
    (r"drop|prob|^p$|momentum|rate$|alpha|beta|gamma|temperature|thresh|sigma|std|margin", "0.1"),
    (r"device", '"cpu"'),
    (r"dtype", "torch.float32"),
    (r"spatial_dims|ndim", "2"),
    (r"kernel_sizes|strides|depths|blocks$|layers$|dilations|ratios|scales", "[1, 1, 1, 1]"),
    (r"kernel|^ks?$|ksize|filter_size", "3"),
    (r"stride|dilation|pad|group|^axis$|_id$|idx|index", "1"),
    (r"head|layer$|depth|block$|factor|scale|ratio|expan|mult|patch|window|level|stage", "2"),
    (r"(norm|act)\w*_(layer|cls|class|fn|func)", "torch.nn.Identity"),
    (r"(^|_)(fn|func|module|model|net|backbone|encoder|decoder|act|activation|norm)$", MODULES[0]),
    (r"(dims|sizes|shape|list|widths)$", SEQUENCES[0]),
)
CALL_ARGUMENTS: tuple[tuple[str, Form], ...] = (
    (r"^(is|use|has|with|do|return|output)_|training|^train$|flag", "False"),
    (r"^[HWBN]$|height|width|size$|^dim$|^num_|^n_|seq_len$|step$|epoch", W),
    (r"device", 'torch.device("cpu")'),
    (r"dtype", "torch.float32"),
    (r"(ids|idx|index|indices|tokens)$", TensorForm((BATCH, WIDTH), "long")),
    (r"(lengths?|lens)$", f"torch.full(({BATCH},), {W})"),
    (r"(list|features|feats|xs)$", TensorForm()),
)
BY_TYPE: dict[object, tuple[Form, ...]] = {
    bool: ("False", "True"),
    int: NUMBERS,
    float: ("0.5", "0.1", "1.0", "2.0"),
    str: (),
    Tensor: (TensorForm(),),
    nn.Module: MODULES,
    dict: (Built("dict"),),
}
TYPE_CHECKING_NAMES = {**vars(typing), "torch": torch, "nn": nn, "Tensor": Tensor}
"""The usual meanings of names that a file imports only under `TYPE_CHECKING`."""


class Choices:
    def __init__(self, subject: Any, hints: Mapping[str, Sequence[str]]) -> None:
        self.namespace, self.hints = vars(sys.modules[subject.__module__]), hints
        self.annotations: dict[Key, Any] = {}
        source = ""
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(subject)
        self.words = list(dict.fromkeys(re.findall(r"""["'][\w.+-]{1,24}["']""", source)))

    def guess_arguments(self, key: Key, callee: str, function: Any) -> Guess:
        """A call of `function` with the likeliest form for each parameter that needs one."""
        guess: Guess = {key: Built(callee)}
        for parameter in list_parameters(function):
            inner = (*key, parameter.name)
            self.annotations[inner] = _resolve_annotation(parameter.annotation, function)
            if parameter.default is parameter.empty:
                guess.update(next(self.propose_alternatives(inner)))
        return guess

    def propose_alternatives(self, key: Key) -> Iterator[Guess]:
        """Each has a form for `key`, and for what is inside that."""
        name, is_input = key[-1], key[0] == "call"
        table = CALL_ARGUMENTS if is_input else SETTINGS
        named = [form for pattern, form in table if re.search(pattern, name)][:1]
        annotation = self.annotations.get(key)
        typed = list(self._propose_for_type(key, annotation))
        hinted = list(self.hints.get(f"{key[0]}.{name}", ()))
        if not is_input:
            hinted += self.hints.get(name, ())
        # Real sizes can be huge, so they come after the small ones.
        modest = [hint for hint in hinted if not re.search(r"\b\d{3}", hint)]
        fitting = (form for form in named if not typed or _has_same_kind(form, typed[0][key]))
        first: list[Form] = [*modest, *fitting]
        yield from ({key: form} for form in first)
        yield from typed
        if not is_input and re.search(r"block$|(_cls|_class|_type)$", name):  # a class of its own
            stem = re.sub(r"(_cls|_class|_type)$", "", name).replace("_", "")
            for cls in self._find_classes(f"(?i){stem}|bottleneck")[:4]:
                yield {key: self.spell_class(cls)}
        if is_input:
            rest: tuple[Form, ...] = (*INPUTS, *hinted)
        else:
            rest = (*FALLBACK_FORMS, *hinted, *self.words[:12], *NUMBERS, *SEQUENCES, "False", "0")
        yield from ({key: form} for form in rest)
        if is_input:
            yield {key: Built(self.choose_container()), (*key, "x"): TensorForm()}
        for cls in (
            self._find_classes(r"(Config|Cfg|Args)$")
            if isinstance(next(iter(named), ""), Built)
            else ()
        ):
            yield self.guess_arguments(key, self.spell_class(cls), cls)

    def choose_container(self) -> str:
        """Return the type of a batch with fields: the file's attribute dict, if it has one."""
        kinds = self._find_classes(r"^(EasyDict|Dict|Munch|SimpleNamespace|\w*(Attr|Dot)\w*Dict)$")
        return next(map(self.spell_class, kinds), "Fields")

    def find_dataclasses(self, fields: set[str]) -> list[str]:
        having = (
            c
            for c in self._find_classes("")
            if fields <= set(getattr(c, "__dataclass_fields__", ()))
        )
        return list(map(self.spell_class, having)) if fields else []

    def spell_class(self, cls: type) -> str:
        own = (name for name, value in self.namespace.items() if value is cls)
        return next(own, f'locate("{cls.__module__}.{cls.__qualname__}")')

    def _find_classes(self, pattern: str) -> list[type]:
        classes = (value for value in list(self.namespace.values()) if isinstance(value, type))
        return [cls for cls in classes if re.search(pattern, cls.__name__)]

    def _propose_for_type(self, key: Key, annotation: Any) -> Iterator[Guess]:
        if hasattr(annotation, "__forward_arg__"):
            annotation = _evaluate_annotation(annotation.__forward_arg__, self.namespace)
        origin, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
        name = getattr(origin, "__name__", None) or getattr(origin, "_name", "")
        forms: Sequence[Form] = ()
        if name in ("Union", "UnionType"):
            for member in members:
                yield from self._propose_for_type(key, member)
        elif name == "Literal":
            forms = [repr(member) for member in members]
        elif name in ("list", "tuple", "Sequence", "Iterable"):
            forms = self._propose_sequences(
                key, members, is_fixed=name == "tuple" and ... not in members
            )
        elif name in ("type", "Callable"):
            forms = MODULES[::-1] if name == "type" else MODULES
        elif not isinstance(origin, type) or origin in (inspect.Parameter.empty, object, Any):
            return
        elif origin in BY_TYPE or origin is type(None):
            forms = (
                self.words[:12] or ['"name"'] if origin is str else BY_TYPE.get(origin, ("None",))
            )
        elif issubclass(origin, Tensor):
            forms = [TensorForm((BATCH, WIDTH), "long") if "Long" in name else TensorForm()]
        elif issubclass(origin, enum.Enum):
            forms = [f"{self.spell_class(origin)}.{member.name}" for member in origin]
        elif len(key) < MAX_DEPTH and origin.__module__.partition(".")[0] not in (
            "torch",
            "builtins",
        ):
            yield self.guess_arguments(key, self.spell_class(origin), origin)
        yield from ({key: form} for form in forms)

    def _propose_sequences(
        self, key: Key, members: Sequence[Any], is_fixed: bool
    ) -> Sequence[Form]:
        inner = next(self._propose_for_type(key, members[0]), {}).get(key) if members else None
        lengths = [len(members)] if is_fixed and members else [2, 4, 3, 1]
        if isinstance(inner, TensorForm) or (key[0] == "call" and not members):
            return [TensorForm(count=length) for length in lengths]
        values = [inner] if isinstance(inner, str) and inner != W else [W, "1", "2"]
        brackets = "({},)" if is_fixed else "[{}]"
        return [brackets.format(", ".join([v] * length)) for length in lengths for v in values]


def list_parameters(function: Any) -> list[inspect.Parameter]:
    """Return the keyword parameters; for a class, also those that `**kwargs` forwards."""
    if not isinstance(function, type):
        owners = [function]
    else:
        owners = [vars(c)["__init__"] for c in function.__mro__ if "__init__" in vars(c)]
    found: dict[str, inspect.Parameter] = {}
    for owner in owners:
        try:
            given = list(get_signature(owner, with_annotations=True).parameters.values())
        except (TypeError, ValueError):
            break
        is_method = isinstance(function, type) or (given and given[0].name == "self")
        for parameter in given[bool(is_method) :]:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                is_inherited = owner is not owners[0]
                found.setdefault(
                    parameter.name, parameter.replace(default=None) if is_inherited else parameter
                )
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in given):
            break
    return list(found.values())


def _resolve_annotation(annotation: Any, function: Any) -> Any:
    if not isinstance(annotation, str):
        return annotation
    owner = inspect.unwrap(
        getattr(function, "__init__" if isinstance(function, type) else "__wrapped__", function)
    )
    return _evaluate_annotation(annotation, getattr(owner, "__globals__", {}))


def _evaluate_annotation(source: str, namespace: Mapping[str, Any]) -> Any:
    try:
        return eval(source, {**TYPE_CHECKING_NAMES, **namespace})
    except Exception:  # it may be imported for type checkers only
        return None


def _has_same_kind(form: Form, other: Form) -> bool:
    """Return whether a form that the name suggests has the annotated type."""

    def get_type(value: Form) -> type:
        try:
            return type(ast.literal_eval(value)) if isinstance(value, str) else type(value)
        except ValueError:
            return object

    return get_type(form) is get_type(other)
