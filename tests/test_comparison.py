"""What is compared, and how closely."""

import collections
import sys
import threading
import types

import pytest
import torch

from compilefix.worker.values.distance import measure_distance
from compilefix.worker.values.snapshots import Uncomparable, create_snapshot
from compilefix.worker.values.structures import walk_value
from compilefix.worker.values.text import is_same_text
from harness import make_source

COMPILING = "torch.compiler.is_compiling()"
CONTAINERS = {
    "deque": lambda item: collections.deque([item]),
    "mapping proxy": lambda item: types.MappingProxyType({"a": item}),
    "values": lambda item: {"a": item}.values(),
    "items": lambda item: {"a": item}.items(),
    "keys": lambda item: {item: 1}.keys(),
    "set": lambda item: {item},
    "chain map": lambda item: collections.ChainMap({"a": item}),
    "bytearray": lambda item: bytearray([item]),
    "generator state": lambda item: torch.Generator().manual_seed(item),
}
if sys.version_info >= (3, 15):
    CONTAINERS["frozendict"] = lambda item: frozendict(a=item)  # noqa: F821


def snapshot_members(value):
    return {path: create_snapshot(item) for path, item in walk_value(value)}


def find_mismatch(expected, actual):
    snapshots = (create_snapshot(tensor, is_output=True) for tensor in (expected, actual))
    return measure_distance(*snapshots).mismatch


@pytest.mark.parametrize("create", CONTAINERS.values(), ids=CONTAINERS)
def test_the_content_of_each_container_is_read(create):
    assert snapshot_members(create(1)) == snapshot_members(create(1))
    assert snapshot_members(create(1)) != snapshot_members(create(2))


@pytest.mark.parametrize("value", [threading.Lock(), (n for n in "ab")], ids=["lock", "generator"])
def test_an_unreadable_value_is_marked(value):
    assert isinstance(create_snapshot(value), Uncomparable)


@pytest.mark.parametrize("size", [10, 600_000])
@pytest.mark.parametrize("sentinel", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_large_value_hides_no_small_difference(size, sentinel):
    expected = torch.linspace(0.5, 1, size).index_fill(0, torch.arange(2, size), sentinel)
    actual = expected.clone()
    actual[0] = 0.52

    assert find_mismatch(expected, actual)
    assert not find_mismatch(expected, expected * (1 - 2e-7))


@pytest.mark.parametrize(
    ("expected", "actual", "is_same"),
    [
        ("loss tensor(0.2592, grad_fn=<MeanBackward0>)", "loss tensor(0.2593)", True),
        ("mean 0.259177595", "mean 0.259177601", True),
        ("<Net at 0x7f3a12345678>", "<Net at 0x7f3a87654321>", True),
        ("loss 0.2592", "loss 0.2692", False),
        ("rate 0.1", "rate 0.2", False),
        ("step 100000", "step 100001", False),
        ("loss diverged", "", False),
    ],
)
def test_text_may_differ_only_by_rounding(expected, actual, is_same):
    assert is_same_text(expected, actual, epsilon=0) == is_same


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("print({})", "printed text"),
        ("warnings.warn({})", "the message 'diverged' is lost"),
        ("logging.getLogger('a').warning({})", "the message 'diverged' is lost"),
        ("self.status = {}", "the attribute status"),
    ],
)
def test_a_captured_run_keeps_its_text(project, statement, expected):
    files = (
        make_source(f"{statement.format(text)}\nreturn -x", top="import logging, warnings")
        for text in ("'diverged'", f"'' if {COMPILING} else 'diverged'")
    )

    assert expected in project.verify(*files).findings[0].message


def test_a_write_to_a_global_tensor_is_compared(project):
    top = "STATISTICS = {'calls': torch.zeros(())}"
    files = (
        make_source(f"{code}return -x", top=top) for code in ("", "STATISTICS['calls'].add_(1)\n")
    )

    assert "global variables" in project.verify(*files).findings[0].message


def test_rounding_around_a_true_zero_is_no_difference(project):
    init = "self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)"
    attention = "h = (self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)\n"
    repeats = (
        "return torch.cat([row[:, None].expand(-1, 40, -1) for row in h.unbind(1)], 1)",
        "return h[:, torch.arange(h.shape[1] * 40) // 40]",
    )
    files = (make_source(attention + code, init, inputs="torch.randn(2, 5, 8)") for code in repeats)
    report = project.verify(*files)

    assert report.exit_status == 0, report.findings


def test_ids_in_attributes_are_no_difference(project):
    init = "self.fc = nn.Tanh()\nself.names = {id(self.fc): 'fc', self.fc: id(self.fc)}"

    assert (
        project.verify(*(make_source(c, init) for c in ("return -x", "return x * -1"))).exit_status
        == 0
    )


def test_a_result_that_cannot_be_compared_is_not_passed(project):
    report = project.verify(
        *(make_source(f"return (row {c} for row in x)") for c in ("* 2", "* 3"))
    )

    assert "cannot be compared" in report.findings[0].message


def test_an_attribute_that_cannot_be_compared_is_named(project):
    forwards, init = ("return -x", "return x * -1"), "self.lock = threading.Lock()"
    report = project.verify(*(make_source(code, init, top="import threading") for code in forwards))

    assert report.evidence[0].uncompared == ("lock (a lock)",)


def test_a_model_that_could_be_pickled_still_can(project):
    old, new = (
        make_source("return -x", "self.n = 1"),
        make_source("return -x", "self.f = lambda: 1\nself.n = 1"),
    )

    assert "the pickling of the model" in project.verify(old, new).findings[0].message


def test_a_warning_of_numpy_is_no_message_of_the_model(project):
    forwards = "numpy.mean([])\nreturn -x", "return -x"

    assert not project.verify(
        *(make_source(code, top="import numpy") for code in forwards)
    ).findings
