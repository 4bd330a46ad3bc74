"""The dataflow analyses, against hand-written cases and against executing generated programs."""

import ast
import contextlib
import itertools
import random
import textwrap

import pytest
import torch

from compilefix.dataflow.aliases import may_alias_input, may_be_mutated, may_escape
from compilefix.dataflow.definitions import find_definitions, find_live_uses, is_rebound
from compilefix.dataflow.facts import prove_tensor
from compilefix.project.files import Files
from compilefix.project.project import Project


@pytest.fixture
def parse_function(project):
    def parse(body, parameters="x, c"):
        text = f"import torch\ndef f({parameters}):\n{textwrap.indent(body, '    ')}\n"
        path = project.write(text)
        return Project(Files([path])).get_module(path).functions[0]

    return parse


def list_defining_lines(scope, read):
    """Lines count from the first of the body; 0 is the signature, and None is no value."""
    return {node and node.lineno - 2 for node in find_definitions(scope, read)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = 1\ny = 2\nreturn y", {2}),
        ("y = 1\nif c:\n    y = 2\nreturn y", {1, 3}),
        ("if c:\n    y = 2\nreturn y", {2, None}),
        ("y = 1\nif c:\n    y = 2\n    return 0\nreturn y", {1}),
        ("y = 1\nfor _ in c:\n    x = y\n    y = 2", {1, 4}),
        ("y = 1\nwhile c:\n    y = 2\n    break\nelse:\n    y = 3\nreturn y", {3, 6}),
        ("y = 1\ntry:\n    y = c()\n    y = c()\nexcept E:\n    return y", {1, 3, 4}),
        ("y = 1\nwith c:\n    y = c()\nreturn y", {1, 3}),
        ("y = 1\nx = [y for y in c]\nreturn y", {1}),
        ("y = 1\nx = c and (y := 2)\nreturn y", {1, 2}),
        ("y = 1\ng = lambda: y\ny = 2", {1, 3}),
        ("y = 1\ng = lambda y=y: 0", {1}),
        ("y = 1\ndef g():\n    y = 2\nreturn y", {1}),
        ("y = 1\ndef g():\n    nonlocal y\n    y = 2\nreturn y", {1, 3, 4, None}),
        ("y = 1\nmatch c:\n    case [y]:\n        pass\nreturn y", {1, 3}),
        ("y = 1\ny: int\nreturn y", {1, 2}),
    ],
)
def test_the_definitions_that_reach_the_last_read(parse_function, body, expected):
    scope = parse_function(body)
    read = max(scope.find_reads("y"), key=lambda node: node.lineno)

    assert list_defining_lines(scope, read) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if c:\n    y = 1\nreturn y", True),
        ("if c:\n    y = 1\ny = 2\nreturn y", False),
        ("if c:\n    y = 1\nif x:\n    y = 2\nreturn y", True),
        ("if c:\n    y = 1\ny += 1", True),
        ("for _ in x:\n    if c:\n        y = y + 1", True),
        ("for _ in x:\n    if c:\n        y = 1\n        print(0)\n    y = 2", False),
    ],
)
def test_liveness_after_a_branch(parse_function, body, expected):
    scope = parse_function(body)

    assert bool(find_live_uses(scope, "y", scope.find_nodes(ast.If)[0])) is expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = x\nb = x", False),
        ("a = x\nx = 1\nb = x", True),
        ("x = abs(x)\nb = x", True),
        ("a = x\nb = x\nx = 1", False),
        ("a = x\nfor _ in c:\n    b = x\n    x = 1", True),
        ("for _ in c:\n    a = x\n    b = x\n    x = 1", False),
    ],
)
def test_rebinding_between_two_reads(parse_function, body, expected):
    scope = parse_function(body)

    assert is_rebound(scope, "x", *scope.find_reads("x")) is expected


def generate_block(generator, depth, is_in_loop=False):
    """`y = LINE` later gets its own line number, so a read of `y` shows its definition."""
    lines = []
    for _ in range(generator.randint(1, 3)):
        simple = ["y = LINE", "read(LINE, y)", "risk()", "if flip(): return"]
        simple += ["if flip(): break", "if flip(): continue"] if is_in_loop else []
        compound = [
            ["if flip():", "else:"],
            ["for _ in range(flip() + flip()):", "else:"],
            ["try:", "except ValueError:", "finally:"],
            ["try:", "except ValueError:", "else:"],
            ["with suppress(ValueError):"],
        ]
        if not depth or generator.random() < 0.5:
            lines.append(generator.choice(simple))
            continue
        for header in generator.choice(compound):
            if header == "finally:":
                block = [generator.choice(simple[:2])]
            else:
                block = generate_block(generator, depth - 1, is_in_loop or header.startswith("for"))
            lines += [header, *(f"    {line}" for line in block)]
    return lines


@pytest.mark.parametrize("seed", range(40))
def test_every_executed_definition_is_found(parse_function, seed):
    generator, observed = random.Random(seed), set()
    lines = ["y = LINE", *generate_block(generator, 3), "read(LINE, y)"]
    body = "\n".join(line.replace("LINE", str(number)) for number, line in enumerate(lines, 1))
    scope = parse_function(body, "flip, read, risk")

    def flip():
        return generator.random() < 0.4

    def risk():
        if flip():
            raise ValueError

    namespace = {"suppress": contextlib.suppress}
    exec(scope.module.source.text, namespace)
    for _ in range(200):
        with contextlib.suppress(ValueError):
            namespace["f"](flip, lambda *pair: observed.add(pair), risk)

    reads = scope.find_reads("y")
    assert observed
    assert observed <= {(r.lineno - 2, n) for r in reads for n in list_defining_lines(scope, r)}


@pytest.mark.parametrize(
    ("body", "is_mutated", "escapes"),
    [
        ("y = x.view(-1)[0]\ny += 1", True, True),
        ("torch.unbind(x)[0].zero_()", True, True),
        ("torch.nn.functional.relu(x.T, True)", True, True),
        ("y = x.t()\ny = c\ny += 1", False, False),
        ("y = x * 2\ny += 1\nreturn y", False, False),
        ("return [x.detach()]", False, True),
        ("c(x)", False, True),
    ],
)
def test_aliases_of_an_argument(parse_function, body, is_mutated, escapes):
    scope = parse_function(body, "x: torch.Tensor, c")
    [read] = scope.find_reads("x")

    assert (may_be_mutated(scope, read), may_escape(scope, read)) == (is_mutated, escapes)


@pytest.mark.parametrize(
    ("body", "expected"),
    [("y = x[0]\ny += 1", True), ("y = x + 1\ny += 1", False), ("for y in x:\n    pass", True)],
)
def test_a_variable_that_may_alias_an_argument(parse_function, body, expected):
    scope = parse_function(f"{body}\nreturn y", "x: torch.Tensor")

    assert may_alias_input(scope, scope.find_reads("y")[-1]) is expected


OPERATIONS = [
    *("({a} + {b})", "({a} * 2)", "({a} * 0.5)", "({a} / 2)", "({a} > {b})", "(-{a})", "(~{a})"),
    *(
        "({a} & {b})",
        "{a}.sum()",
        "{a}.sum(0)",
        "{a}.mean()",
        "{a}.max()",
        "{a}.any()",
        "{a}.abs()",
    ),
    *("{a}.long()", "{a}.double()", "{a}.detach()", "{a}.exp()", "{a}.argmax()", "{a}.flatten()"),
    *("{a}.clamp(min=1)", "{a}.clamp(min=0.5)", "torch.where({a} > 0, {b}, 1)", "{a}[0]"),
    *("torch.zeros_like({a})", "torch.ones_like({a}, dtype=torch.int32)", "{a}.to({b})"),
    *("{a}.masked_fill({b} > 0, 0)", "{a}.type_as({b})", "({a} // 2)", "{a}.cumsum(0)"),
]


@pytest.mark.parametrize("seed", range(20))
def test_proven_facts_hold_for_every_dtype_and_rank(parse_function, seed):
    generator, names = random.Random(seed), ["x", "y"]
    lines = []
    for index in range(12):
        code = generator.choice(OPERATIONS).format(
            a=generator.choice(names), b=generator.choice(names)
        )
        lines.append(f"v{index} = {code}")
        names.append(f"v{index}")
    scope = parse_function("\n".join(lines), "x: torch.Tensor, y: torch.Tensor")
    facts = {node.targets[0].id: prove_tensor(scope, node.value) for node in scope.node.body}
    dtypes = (torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)
    inputs = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,), (2, 2))]

    for x, y in itertools.product(inputs, repeat=2):
        values = {"torch": torch, "x": x.clone().requires_grad_(x.is_floating_point()), "y": y}
        for line in lines:
            with contextlib.suppress(RuntimeError, TypeError, IndexError, NameError):
                exec(line, values)
        results = [(fact, values[name]) for name, fact in facts.items() if fact and name in values]
        for fact, value in results:
            assert fact.rank in (None, value.ndim)
            assert not fact.is_floating or value.is_floating_point()
            assert not fact.is_integral or not value.is_floating_point()
            assert not fact.is_detached or not value.requires_grad
            assert not isinstance(fact.dtype, str) or value.dtype == getattr(torch, fact.dtype)
        for (fact, value), (other_fact, other) in itertools.combinations(results, 2):
            assert fact.dtype != other_fact.dtype or value.dtype == other.dtype
            assert fact.shape != other_fact.shape or value.shape == other.shape
    assert sum(map(bool, facts.values())) > len(facts) // 2
