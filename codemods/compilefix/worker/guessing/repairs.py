"""What to try next after a guess has failed, most promising first."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from compilefix.worker.guessing.choices import Choices
from compilefix.worker.guessing.forms import (
    BATCH,
    WIDTH,
    Built,
    Form,
    Guess,
    Key,
    TensorForm,
    replace_part,
)

MAX_ELEMENTS = 1_000_000
FILLERS = frozenset({"are", "the", "following", "values", "types", "but", "got"})
IMAGE_SIZES = (32, 64, 28, 8, 224, 128, 256)
Reshape = Callable[[TensorForm], TensorForm]


@dataclass(frozen=True)
class AttemptError:
    text: str
    in_call: bool
    words: tuple[str, ...]
    """The names on the lines that failed, innermost first."""
    layer: nn.Module | None
    """The innermost module that was running."""
    numbers: tuple[int, ...]
    """The sizes that the modules on the stack hold."""


def propose_repairs(guess: Guess, error: AttemptError, choices: Choices) -> Iterator[Guess]:
    known = [key for key in (*guess, *choices.annotations) if len(key) > 1]
    keys = [
        key
        for key in dict.fromkeys(known)
        if key[:-1] in guess and isinstance(guess[key[:-1]], Built)
    ]
    keys = [key for key in keys if error.in_call or key[0] == "model"]
    words = (*re.findall(r"\w+", error.text), *error.words)
    named = sorted(
        (k for k in keys if k[-1] in words), key=lambda k: (k not in guess, words.index(k[-1]))
    )
    others = [key for key in keys if key not in named and key in guess]

    def propose_alternatives(key: Key) -> Iterator[Guess]:
        return (replace_part(guess, key, part) for part in choices.propose_alternatives(key))

    yield from _add_missing_field(guess, error, [*named, *others], choices)
    yield from itertools.islice(_use_suggested_string(guess, error, [*named, *others]), 6)
    yield from itertools.islice(_use_suggested_numbers(guess, error, [*named, *others]), 10)
    streams = [
        _interleave(map(propose_alternatives, named)),
        _interleave(map(propose_alternatives, others)),
    ]
    is_about_types = error.text.startswith(("TypeError", "AttributeError"))
    if error.in_call:
        streams.insert(is_about_types, _reshape_inputs(guess, error, [*named, *others]))
    streams.insert(2, _rescale_sizes(guess, error))
    yield from itertools.islice(streams[0], 8)
    yield from _interleave([streams[0], *streams])


def _interleave(streams: Iterable[Iterator[Guess]]) -> Iterator[Guess]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams)))


def _add_missing_field(
    guess: Guess, error: AttemptError, keys: list[Key], choices: Choices
) -> Iterator[Guess]:
    missing = re.search(
        r"(?:KeyError: |no attribute |required \w+(?:-only)? arguments?: )'(\w+)'", error.text
    )
    if not missing or not missing[1].isidentifier():
        return
    needs_argument = "required" in error.text
    holders = [("call",) if error.in_call else ("model",)] * needs_argument + keys
    for key in sorted(
        (k for k in holders if k in guess), key=lambda k: not isinstance(guess[k], Built)
    ):
        field = (*key, missing[1])
        if field not in guess:
            container = Built(choices.choose_container() if key[0] == "call" else "Fields")
            holder = (
                guess
                if isinstance(guess[key], Built)
                else replace_part(guess, key, {key: container})
            )
            yield {**holder, **next(choices.propose_alternatives(field))}


def _use_suggested_string(guess: Guess, error: AttemptError, keys: list[Key]) -> Iterator[Guess]:
    """An error that refuses a value often lists those that it would take."""
    if found := re.search(
        r"(one of|options are|[Cc]hoose from|[Ss]upported\b|must be in)(.*)", error.text
    ):
        words = [word for word in re.findall(r"[A-Za-z][\w-]{2,}", found[2]) if word not in FILLERS]
        settings = [key for key in keys if key[0] == "model" and isinstance(guess.get(key), str)]
        for key in sorted(settings, key=lambda key: not re.match(r"""["']""", str(guess[key]))):
            yield from ({**guess, key: repr(word)} for word in words[:2])


def _use_suggested_numbers(guess: Guess, error: AttemptError, keys: list[Key]) -> Iterator[Guess]:
    """A target of the shape that is asked for, or a channel count that makes up what is missing."""
    tensors = {k: f for k in keys if isinstance(f := guess.get(k), TensorForm) and len(f.shape) > 1}
    if found := re.search(r"Expected target size \[([\d, ]+)\]", error.text):
        target = TensorForm(tuple(map(int, found[1].split(","))), "long")
        yield from ({**guess, key: target} for key, form in tensors.items() if form.kind == "long")
    if found := re.search(r"to have (\d+) channels, but got (\d+)", error.text):
        missing = int(found[1]) - int(found[2])
        for key, form in tensors.items():
            if (size := form.shape[1] + missing) > 0:
                yield {**guess, key: form.resize_axes(slice(1, 2), size)}
        for key in (key for key in keys if re.search(r"(^|_)in|^dim$", key[-1])):
            if str(code := guess.get(key)).isdigit() and (size := int(str(code)) - missing) > 0:
                yield {**guess, key: str(size)}


def _rescale_sizes(guess: Guess, error: AttemptError) -> Iterator[Guess]:
    """Scale all widths together, and all list lengths together."""
    for size in (64, *(n for n in _parse_integers(error.text) if n <= 512), 32, 256):
        wider = {key: _set_width(form, size) for key, form in guess.items()}
        yield {key: wider[key] if key[0] == "model" else guess[key] for key in guess}
        yield wider
    for length in (4, 3, 5, 1):
        yield {
            key: _set_length(form, length) if isinstance(form, str) else form
            for key, form in guess.items()
        }


def _set_width(form: Form, size: int) -> Form:
    if isinstance(form, TensorForm):
        axes = slice(1, 2) if len(form.shape) > 3 else slice(-1, None)
        return form.resize_axes(axes, size) if form.shape[axes] == (WIDTH,) else form
    return re.sub(rf"\b{WIDTH}\b", str(size), form) if isinstance(form, str) else form


def _set_length(code: str, length: int) -> str:
    return re.sub(r"^\[(\d+)[\d, ]*\]$", lambda found: str([int(found[1])] * length), code)


def _reshape_inputs(guess: Guess, error: AttemptError, keys: list[Key]) -> Iterator[Guess]:
    tensors = {k: f for k in keys if isinstance(f := guess.get(k), TensorForm) and f.shape}
    groups = [list(tensors), *([key] for key in tensors)][: 6 if len(tensors) > 1 else 1]
    if "item" in error.words:  # without that, what has to be one number is a Python number
        for key in tensors:
            yield from ({**guess, key: TensorForm((), kind)} for kind in ("long", "float"))
    changes: Iterator[Guess] = (
        {k: reshape(tensors[k]) for k in g} for reshape in _propose_reshapes(error) for g in groups
    )
    for forms in _interleave([changes, changes, _align_shapes(guess, tensors)]):
        sizes = [math.prod(form.shape) for form in forms.values() if isinstance(form, TensorForm)]
        if all(1 < size <= MAX_ELEMENTS for size in sizes):
            yield {**guess, **forms}


def _align_shapes(guess: Guess, tensors: dict[Key, TensorForm]) -> Iterator[Guess]:
    """Masks, targets and the like take their shape from the first input."""
    shape = next(
        (f.shape for k, f in guess.items() if k[0] == "call" and isinstance(f, TensorForm)), ()
    )
    batch, space = shape[:1], shape[2:]
    shapes = (
        shape,
        shape[:2],
        batch + space,
        batch,
        shape[:-1],
        (*batch, 1, *space),
        shape[1:2] * 2,
    )
    _, *later = [key for key in guess if key in tensors] or [()]
    if len(later) > 1 and len(shape) == 4:  # such as a mean and a deviation for each channel
        yield {key: replace(tensors[key], shape=shape[1:2]) for key in later}
    for aligned in dict.fromkeys(shapes):
        for key, form in list(tensors.items())[:4]:
            yield {key: replace(form, shape=aligned)}
            if re.search(r"label|target|^y|gt|mask", key[-1]):
                yield {key: TensorForm(aligned, "bool" if "mask" in key[-1] else "long")}


def _propose_reshapes(error: AttemptError) -> Iterator[Reshape]:
    def set_rank(rank: int, kind: str | None = None) -> Reshape:
        def reshape(form: TensorForm) -> TensorForm:
            grown = (*form.shape, *[form.shape[-1]] * rank)
            return replace(form, shape=grown[:rank], kind=kind or form.kind)

        return reshape

    def resize_axes(axes: slice, size: int) -> Reshape:
        return lambda form: form.resize_axes(axes, size)

    def set_fields(**fields: object) -> Reshape:
        return lambda form: replace(form, **fields)  # type: ignore[arg-type]

    yield from _propose_layer_shapes(error.layer)
    if re.search(r"(one|single|1) channel", error.text):
        yield resize_axes(slice(1, 2), 1)
    if re.search(r"dimension 0|batch", error.text):
        yield resize_axes(slice(1), 1)
    if found := re.search(r"input to conv(?:_transpose)?(\d)d", error.text):
        yield set_rank(int(found[1]) + 2)
    if found := re.search(r"multiplied \(\d+x([1-9]\d*) and (\d+)x", error.text):  # after a flatten
        ratio = math.sqrt(int(found[2]) / int(found[1]))
        for margin in (0, 4, 2, 8):
            yield partial(_scale_form, ratio=ratio, margin=margin)
    if excess := _count_excess_axes(
        error.text
    ):  # an embedding, say, has added one to those of the input
        yield lambda form: replace(form, shape=form.shape[:-excess])
    if found := re.search(r"expected (\d)(\b|D)", error.text):
        rank = int(found[1])
        yield lambda form: replace(
            form,
            shape=(BATCH, *[2] * (rank - 2), form.shape[-1])
            if rank > 5
            else set_rank(rank)(form).shape,
        )
    yield lambda form: replace(form, shape=(BATCH, *form.shape))
    if re.search(r"[Ll]ong|[Ii]nt(\b|64|eg)|indices|index", error.text):
        yield from (set_fields(kind="long"), set_rank(2, "long"), set_rank(1, "long"))
    if re.search(r"[Bb]ool|mask|bitwise|~", error.text):
        yield from (set_fields(kind="bool"), set_rank(2, "bool"))
    if re.search(r"[Ff]loat", error.text):
        yield set_fields(kind="float")
    if re.search(r"too small|greater than actual|[Pp]adding", error.text):
        yield from (resize_axes(slice(2, None), size) for size in IMAGE_SIZES)
    yield from map(set_rank, (4, 2, 5, 3, 1))
    channels, last, space = slice(1, 2), slice(-1, None), slice(2, None)
    for size in dict.fromkeys((*_parse_integers(error.text), 3, 1, *error.numbers)):
        yield from (resize_axes(axes, size) for axes in (channels, last, space))
    yield from (resize_axes(space, size) for size in IMAGE_SIZES)
    yield from (
        resize_axes(channels, size) for size in (WIDTH * WIDTH, WIDTH * WIDTH + 1, 49, 196, 197)
    )
    yield from (resize_axes(slice(1), size) for size in (1, WIDTH, 2))
    for count, growth in itertools.product((2, 3, 4, 5, 0), ((1, 1), (1, 0.5), (2, 0.5), (1, 2))):
        yield set_fields(count=count, growth=growth)
    yield from (set_fields(kind="long"), set_fields(kind="bool"))


def _count_excess_axes(text: str) -> int:
    if found := re.search(r"(?i)expected (\d) ?-?d\D*(?:received|got) (\d)\b", text):
        return max(int(found[2]) - int(found[1]), 0)
    return int("too many values to unpack" in text)


def _scale_form(form: TensorForm, ratio: float, margin: int) -> TensorForm:
    """Return an image form with `ratio` times the height, after a crop by `margin`."""
    return form.resize_axes(slice(-2, None), round((form.shape[-1] - margin) * ratio) + margin)


def _propose_layer_shapes(layer: nn.Module | None) -> Iterator[Reshape]:
    """Propose the input shape that the failing layer expects, in case it is the first."""
    rank = re.search(r"([123])d$", type(layer).__name__)
    channels = _get_layer_size(layer, "in_channels", "num_features", "num_channels")
    if rank:
        yield lambda form: replace(
            form,
            shape=(BATCH, channels or WIDTH, *[max(form.shape[-1], 8)] * int(rank[1])),
            kind="float",
        )
    if channels:
        yield lambda form: form.resize_axes(slice(1, 2), channels)
    if features := _get_layer_size(
        layer, "in_features", "input_size", "embed_dim", "normalized_shape"
    ):
        yield lambda form: form.resize_axes(slice(-1, None), features)
        yield lambda form: replace(form, shape=(BATCH, features))
        yield lambda form: form.resize_axes(slice(1, 2), features)


def _get_layer_size(layer: nn.Module | None, *names: str) -> int:
    found = next(
        (vars(layer)[name] for name in names if layer is not None and name in vars(layer)), 0
    )
    found = found[-1] if isinstance(found, tuple) and found else found
    return found if isinstance(found, int) else 0


def _parse_integers(text: str) -> list[int]:
    found = dict.fromkeys(map(int, re.findall(r"(?<![\d.])\d{1,5}(?![\d.]\d)", text)))
    return [number for number in found if number not in (0, WIDTH)][:6]
