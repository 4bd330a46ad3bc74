"""Each module in a subpackage is one rule, named after its file and documented by its docstring.

It defines `find` and `EXAMPLE`, and may define `IS_FREE` and `scopes`: see `Rule`.
"""

import functools
import importlib
from collections.abc import Collection
from pathlib import Path

from compilefix.errors import CompilefixError, suggest_spelling
from compilefix.rules.rule import Rule

RUNTIME_ONLY_RULES = frozenset(
    """backend-probe boxed-size byte-mask causal-mask-probe checkpoint-side-effect
    custom-container data-attribute device-argument late-probe lazy-table mixed-masks numpy-constant
    numpy-number numpy-round-trip packed-sequence parked-size passed-sizes pinned-size
    python-random recurrent-layer size-in-tensor step-counter tensor-bound tensor-deepcopy
    tensor-extremum tensor-index timer writing-loop""".split()  # noqa: SIM905
)
"""The rules that need run-time observations. `check` does not import them."""


@functools.cache
def _list_rule_modules() -> dict[str, str]:
    paths = sorted(Path(__file__).parent.glob("*/[a-z]*.py"), key=lambda path: path.stem)
    return {p.stem.replace("_", "-"): f"{__name__}.{p.parent.name}.{p.stem}" for p in paths}


def list_rule_names() -> list[str]:
    return list(_list_rule_modules())


def all_rules() -> dict[str, Rule]:
    return {name: rule_named(name) for name in list_rule_names()}


def require_rule(name: str) -> str:
    if name not in list_rule_names():
        hint = suggest_spelling(name, list_rule_names()) or "`compilefix rules` lists them"
        raise CompilefixError(f"there is no rule {name!r}; {hint}")
    return name


def select_rules(select: Collection[str], ignore: Collection[str]) -> list[str]:
    ignored = set(map(require_rule, ignore))
    selected = map(require_rule, dict.fromkeys(select or list_rule_names()))
    return [name for name in selected if name not in ignored]


@functools.cache
def rule_named(name: str) -> Rule:
    module = importlib.import_module(_list_rule_modules()[require_rule(name)])
    return Rule(
        name=name,
        documentation=(module.__doc__ or "").strip(),
        example=module.EXAMPLE.lstrip(),
        find=module.find,
        scopes=getattr(module, "scopes", None),
        is_free=getattr(module, "IS_FREE", False),
    )
