"""Searches for arguments that run a module, always going on from the guess that got furthest."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import math
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from compilefix.protocol.examples import GuessedExample
from compilefix.protocol.jobs import GuessJob
from compilefix.worker.examples.builders import build_guess, get_entry_function
from compilefix.worker.examples.factory import BadExampleError, Inputs, move_inputs
from compilefix.worker.examples.signatures import get_signature
from compilefix.worker.execution.messages import TORCH_DIRECTORY
from compilefix.worker.guessing.choices import Choices, list_parameters
from compilefix.worker.guessing.forms import (
    BATCH,
    CALL,
    MODEL,
    Built,
    Form,
    Guess,
    TensorForm,
    render_guess,
    replace_part,
)
from compilefix.worker.guessing.repairs import AttemptError, propose_repairs
from compilefix.worker.isolation.confinement import explain_denial
from compilefix.worker.values.structures import find_tensors

MAX_ATTEMPTS = 500
SEARCH_TIMEOUT = 20
MAX_OPERATIONS = 5000
"""Dynamo unrolls loops. The largest usual networks stay below this."""
ATTEMPT_TIMEOUT = 10
DECLARED_INPUTS = ("dummy_inputs", "example_input_array")
DEPTH = re.compile(r"(^|_)(depths?|n?layers|blocks)$|^(num|n)_\w*(layer|block)$")
ATTEMPTS_PER_BRANCH = 10
"""Guesses that got equally far take turns of so many repairs."""


@dataclass(frozen=True)
class Attempt:
    guess: Guess
    lines: frozenset[object]
    """What ran in the step that it got to."""
    error: AttemptError | None

    @property
    def progress(self) -> tuple[bool, int]:
        return not self.error or self.error.in_call, len(self.lines)


@dataclass
class _SearchBranch:
    rank: tuple[int, ...]
    untried: Iterator[Guess]


class _OperationCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += not isinstance(result, (int, torch.Size, torch.dtype, torch.device))
        return result


class _AttemptTimeoutError(Exception):
    pass


def guess_examples(subject: Any, job: GuessJob) -> list[GuessedExample]:
    """Return the simplest valid call, and one with optional inputs if that covers more code."""
    search = _Search(subject, job)
    plain = search.find_working(search.first, MAX_ATTEMPTS)
    if plain.error:
        plain = search.try_configuration_files(plain)
    if plain.error:
        raise BadExampleError(f"no guess runs it ({plain.error.text[:300]})")
    plain = search.reduce_depth(search.refine_types(plain))
    search.run_attempt(plain.guess, during_call=(operations := _OperationCounter()))
    if operations.count > MAX_OPERATIONS:
        raise BadExampleError(
            f"its guess makes {operations.count:,} tensor operations, which would take minutes "
            "to capture; to have it run all the same, give it as an example"
        )
    found = (
        [plain, fuller] if (fuller := search.add_optional_inputs(plain)) is not plain else [plain]
    )
    guesses = [search.make_sizes_distinct(attempt).guess for attempt in found]
    examples = [search.create_example(guess) for guess in guesses]
    with contextlib.suppress(OSError, TypeError):
        if "training" in inspect.getsource(subject):
            examples.append(replace(examples[-1], training=True))
    return examples


class _Search:
    def __init__(self, subject: Any, job: GuessJob) -> None:
        self.subject, self.job = subject, job
        self.choices = Choices(subject, job.hints)
        self.deadline = time.monotonic() + SEARCH_TIMEOUT
        self.tried: set[frozenset[object]] = set()
        self.offered: list[str] = []
        self._model: tuple[str, nn.Module] | None = None
        name, entry = job.subject.example.name, get_entry_function(subject)
        self.first = self.choices.guess_arguments(CALL, "dict", entry)
        if isinstance(subject, type):
            self.first.update(self.choices.guess_arguments(MODEL, name, subject))
        else:
            self.first[MODEL] = name
        with contextlib.suppress(OSError, TypeError):
            classes = [
                cls for cls in getattr(subject, "__mro__", ()) if cls not in nn.Module.__mro__
            ]
            source = "".join(map(inspect.getsource, classes))
            self.offered = [
                f"inputs_in(model, {name!r})" for name in DECLARED_INPUTS if name in source
            ]
        for given in get_signature(entry).parameters.values():
            if given.kind is given.VAR_POSITIONAL and not list_parameters(entry):
                self.first[(*CALL, given.name)] = TensorForm(count=1)

    def create_example(self, guess: Guess) -> GuessedExample:
        example = self.job.subject.example
        return GuessedExample(
            example.path, example.name, render_guess(guess, MODEL), render_guess(guess, CALL)
        )

    def find_working(self, start: Guess, budget: int) -> Attempt:
        """Return an attempt without an error, or else the one that ran the most code."""
        best = attempt = self.run_attempt(start)
        leads: list[_SearchBranch] = []
        met: set[object] = set()
        for number in range(budget):
            if self.offered and attempt.progress[0]:  # the model is built, and may know its inputs
                own = self.run_attempt(
                    replace_part(attempt.guess, CALL, {CALL: self.offered.pop()})
                )
                attempt = attempt if own.error else own
            if not attempt.error:
                return attempt
            best = max(best, attempt, key=lambda found: found.progress)
            if (novelty := (attempt.progress, attempt.error.text)) not in met:
                met.add(novelty)
                rank = (*(-part for part in attempt.progress), 0, number)
                untried = propose_repairs(attempt.guess, attempt.error, self.choices)
                leads.append(_SearchBranch(rank, untried))
            if not (guess := self._pop_guess(leads)) or time.monotonic() > self.deadline:
                break
            attempt = self.run_attempt(guess)
        return best if attempt.error else attempt

    def _pop_guess(self, leads: list[_SearchBranch]) -> Guess | None:
        while leads:
            lead = min(
                leads, key=lambda it: (*it.rank[:2], it.rank[2] // ATTEMPTS_PER_BRANCH, it.rank[3])
            )
            lead.rank = (*lead.rank[:2], lead.rank[2] + 1, lead.rank[3])
            for guess in lead.untried:
                if frozenset(guess.items()) not in self.tried:
                    return guess
            leads[:] = [other for other in leads if other is not lead]
        return None

    def try_configuration_files(self, failed: Attempt) -> Attempt:
        """Search again with the project's configurations, whose real sizes are slower."""
        guess = self.first
        for key in [key for key in self.first if key[:-1] == MODEL]:
            for code in self.job.hints.get(f"file.{key[-1]}", ()):
                guess = replace_part(guess, key, {key: code})
        if guess is self.first:
            return failed
        self.deadline = time.monotonic() + SEARCH_TIMEOUT
        return max(
            failed, self.find_working(guess, MAX_ATTEMPTS), key=lambda a: (not a.error, a.progress)
        )

    def refine_types(self, best: Attempt) -> Attempt:
        """Rules trust the types that they see, and a number or `Fields` fits almost anywhere."""
        for key in [key for key in self.first if key[:-1] == CALL and key in best.guess]:
            form = best.guess[key]
            others: list[Form] = []
            if isinstance(form, str) and isinstance(self.first[key], TensorForm):
                others = list(_propose_input_forms(best.guess))
            elif form == Built("Fields"):
                fields = {inner[-1] for inner in best.guess if inner[:-1] == key}
                others = [Built(name) for name in self.choices.find_dataclasses(fields)]
            attempts = (self.run_attempt({**best.guess, key: other}) for other in others)
            best = next((found for found in attempts if not found.error), best)
        return best

    def reduce_depth(self, best: Attempt) -> Attempt:
        """Capturing takes time for each layer, and a third runs no code that two do not."""
        fewer: Guess = {
            (*MODEL, parameter.name): repr(depth)
            for parameter in (
                list_parameters(self.subject) if isinstance(self.subject, type) else ()
            )
            if (*MODEL, parameter.name) not in best.guess and DEPTH.search(parameter.name)
            if (depth := _limit_depth(parameter.default)) is not None
        }
        found = self.run_attempt({**best.guess, **fewer}) if fewer else best
        lost = (line for line in best.lines - found.lines if not isinstance(line, int))
        return best if found.error or any(lost) else found

    def add_optional_inputs(self, best: Attempt) -> Attempt:
        """Labels, masks and other optional tensors lead into code that the plain call skips."""
        is_guessed = isinstance(best.guess[CALL], Built)
        for parameter in list_parameters(get_entry_function(self.subject)) if is_guessed else ():
            key = (*CALL, parameter.name)
            part = next(self.choices.propose_alternatives(key))
            is_wanted = re.search(r"label|target|mask|^y$|gt", parameter.name)
            if parameter.default is None and is_wanted and isinstance(part[key], TensorForm):
                classes = self.run_attempt({**best.guess, key: TensorForm((BATCH,), "long")})
                is_labelled = "mask" not in parameter.name and not classes.error
                found = (
                    classes
                    if is_labelled
                    else self.find_working(replace_part(best.guess, key, part), 40)
                )
                if (
                    not found.error
                    and isinstance(found.guess[key], TensorForm)
                    and found.lines - best.lines
                ):
                    best = found
            elif parameter.default is None and isinstance(part[key], TensorForm):
                forms = itertools.islice(_propose_input_forms(best.guess), 2)
                attempts = (self.run_attempt({**best.guess, key: form}) for form in forms)
                best = next((a for a in attempts if not a.error and a.lines > best.lines), best)
        return best

    def make_sizes_distinct(self, best: Attempt) -> Attempt:
        """Where all sizes are alike, a rewrite that mixes two axes up would pass."""
        inputs = {
            k: f for k, f in best.guess.items() if k[0] == "call" and isinstance(f, TensorForm)
        }
        rank = max((len(form.shape) for form in inputs.values()), default=0)
        for axis, size in zip(range(1, rank), (6, 8, 10, 12)):
            forms = {
                k: f.resize_axes(slice(axis, axis + 1), size)
                for k in inputs
                if isinstance(f := best.guess[k], TensorForm)
            }
            found = self.run_attempt({**best.guess, **forms})
            if not found.error and found.lines >= best.lines:
                best = found
        return best

    def run_attempt(self, guess: Guess, during_call: Any = None) -> Attempt:
        self.tried.add(frozenset(guess.items()))
        example, lines, in_call = self.create_example(guess), set[object](), False
        device = torch.device(self.job.subject.device or "cpu")
        build_model, build_inputs = build_guess(self.subject, example)
        try:
            with _enforce_timeout(), _trace_execution(lines), torch.no_grad():
                if not self._model or self._model[0] != example.model:
                    self._model = example.model, build_model().to(device)
                in_call = True
                lines.clear()
                args, kwargs = move_inputs(Inputs(*build_inputs(self._model[1])), device)
                with during_call or contextlib.nullcontext():
                    output = self._model[1](*args, **kwargs)
                if not find_tensors(output) and not find_tensors((args, kwargs)):
                    raise TypeError("it neither takes nor returns a tensor")
        except (Exception, SystemExit) as error:
            return Attempt(guess, frozenset(lines), _describe_error(error, in_call))
        self._model = None  # a call may have changed it
        return Attempt(guess, frozenset(lines), None)


def _propose_input_forms(guess: Guess) -> Iterator[TensorForm]:
    forms = [f for key, f in guess.items() if key[0] == "call" and isinstance(f, TensorForm)]
    shapes = [form.shape for form in forms]
    shapes += [part for shape in shapes for part in (shape[-1:], shape[1:2], shape[:1])]
    return (TensorForm(shape) for shape in dict.fromkeys(shapes) if math.prod(shape) > 1)


def _limit_depth(depth: object) -> object:
    """None if it is that already, or is no depth."""
    if isinstance(depth, (list, tuple)) and all(type(n) is int for n in depth):
        return tuple(min(n, 2) for n in depth) if max(depth, default=0) > 2 else None
    return 2 if type(depth) is int and depth > 2 else None


def _describe_error(error: BaseException, in_call: bool) -> AttemptError:
    words: list[str] = []
    modules: list[nn.Module] = []
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.append(owner)
        if "compilefix" not in frame.f_globals.get("__name__", ""):
            # A `raise` names nothing, but the `if` above it does.
            near = (
                linecache.getline(frame.f_code.co_filename, n) for n in (line, line - 1, line + 1)
            )
            words += re.findall(r"\w+", " ".join(near))
    held = (value for module in modules for value in vars(module).values())
    flat = itertools.chain.from_iterable(v if isinstance(v, tuple) else [v] for v in held)
    numbers = tuple(dict.fromkeys(n for n in flat if type(n) is int and n > 1))[:6]
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
    text += explain_denial(error)
    return AttemptError(text, in_call, tuple(words), next(iter(modules), None), numbers)


@contextlib.contextmanager
def _trace_execution(lines: set[object]) -> Iterator[None]:
    """Collect the lines that run outside torch, and the layers of torch that return."""

    def on_line(frame: FrameType, event: str, _value: object) -> Any:
        if event == "line":
            lines.add((frame.f_code, frame.f_lineno))
        return on_line

    def on_layer(frame: FrameType, event: str, value: object) -> Any:
        if event == "return" and value is not None:
            next_number = sum(type(line) is int for line in lines)
            lines.add(next_number)
        return on_layer

    def on_call(frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if code.co_filename.startswith(TORCH_DIRECTORY):
            return on_layer if code.co_name == "forward" else None
        if code.co_filename.startswith("<"):
            return None
        names = frame.f_locals
        is_model_code = "self" in names and isinstance(names["self"], nn.Module)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return (
            on_line
            if is_model_code
            or ("torch" in frame.f_globals and package not in ("compilefix", "einops"))
            else None
        )

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def _enforce_timeout() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _AttemptTimeoutError(f"it takes more than {ATTEMPT_TIMEOUT} s")

    if sys.platform == "win32":
        yield
        return
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(ATTEMPT_TIMEOUT)
    try:
        yield
    finally:
        signal.alarm(0)
