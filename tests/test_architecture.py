"""The package's layers, import graph and public surface."""

import ast
import functools
import graphlib
from pathlib import Path

import compilefix
from compilefix.engine.blockers import EXPLANATIONS
from compilefix.protocol.blockers import BlockerKind

PACKAGE = Path(compilefix.__file__).parent
LAYERS = [
    "protocol",
    "errors",
    "source",
    "settings",
    "configuration",
    "report",
    "syntax",
    "helpers",
    "project",
    "torch_model",
    "dataflow",
    "analysis",
    "editing",
    "transforms",
    "rules",
    "validation",
    "engine",
    "api",
]
"""Lowest first. `worker` runs in another interpreter, so it is outside this order."""
PUBLIC_MODULES = {"__init__", "api", "configuration", "errors", "report", "settings"}


@functools.cache
def parse_modules():
    """Return the syntax tree of each module, by its name relative to the package."""
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in PACKAGE.rglob("*.py")
    }


def walk_runtime_nodes(node):
    """Like `ast.walk`, without the bodies of `if TYPE_CHECKING`."""
    yield node
    is_typing_only = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_typing_only else ast.iter_child_nodes(node):
        yield from walk_runtime_nodes(child)


def resolve_module(dotted_name):
    """Return the module that is or that defines `dotted_name`."""
    parts = dotted_name.split(".")[1:]
    prefixes = (parts[:length] for length in range(len(parts), -1, -1))
    names = (".".join([*prefix, *suffix]) for prefix in prefixes for suffix in ([], ["__init__"]))
    return next(name for name in names if name in parse_modules())


def find_imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would bypass these tests"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def build_import_graph(walk_nodes=ast.walk):
    """Return the modules of compilefix that each module imports, also inside functions."""
    return {
        module: {
            resolve_module(name)
            for name in find_imported_names(walk_nodes(tree))
            if get_root(name) == "compilefix"
        }
        for module, tree in parse_modules().items()
    }


def get_root(dotted_name):
    return dotted_name.partition(".")[0]


def test_no_layer_imports_a_higher_one():
    ranks = {layer: rank for rank, layer in enumerate([*LAYERS, "__init__", "worker"])}

    violations = [
        f"{module} imports {imported}"
        for module, imports in build_import_graph().items()
        for imported in imports
        if ranks[get_root(imported)] > ranks[get_root(module)]
    ]

    assert sorted(violations) == []


def test_the_worker_imports_only_the_protocol():
    graph = build_import_graph()
    imports = {name for module in graph if get_root(module) == "worker" for name in graph[module]}

    assert set(map(get_root, imports)) == {"protocol", "worker"}


def test_no_module_has_a_runtime_import_cycle():
    graphlib.TopologicalSorter(build_import_graph(walk_runtime_nodes)).prepare()


def test_the_validator_has_no_import_cycle_even_for_annotations():
    packages = "protocol", "worker", "validation"
    graph = {
        name: edges for name, edges in build_import_graph().items() if get_root(name) in packages
    }

    graphlib.TopologicalSorter(graph).prepare()


def test_the_top_level_contains_only_the_public_surface():
    assert {path.stem for path in PACKAGE.glob("*.py")} == PUBLIC_MODULES
    assert set(map(get_root, parse_modules())) == {*LAYERS, "__init__", "worker"}


def test_each_kind_of_blocker_that_is_reported_has_an_explanation():
    assert set(BlockerKind) - EXPLANATIONS.keys() == {BlockerKind.RECOMPILE_LIMIT}
