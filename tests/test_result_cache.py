"""Results are reused while their dependencies are unchanged, and so are processes."""

import os
import time

import pytest

import compilefix
from harness import make_source

BRANCH = "return x * 2 if x.sum() > 0 else x - 1"


def run_dry(**settings):
    """Return the report of a dry run, and whether it ran any job."""
    steps = []
    time.sleep(0.02)  # the result of a job is not kept if a file is as new as its start
    settings = compilefix.Settings(backend="aot_eager", **settings)
    report = compilefix.apply(["."], settings, write=False, progress=steps.append)
    return report, any("(1/" in step for step in steps)


def test_the_same_command_again_runs_no_job(project):
    path = project.write(make_source(BRANCH))
    first, has_first_run = run_dry()
    os.utime(path)
    second, has_second_run = run_dry()

    assert (has_first_run, has_second_run) == (True, False)
    assert first.rewrites
    assert second == first
    assert run_dry(cache=False)[1]


@pytest.mark.parametrize("changed", ["module", "data", "variable"])
def test_a_change_to_anything_that_the_model_reads_is_seen(project, changed, monkeypatch):
    project.write("LIMIT = 0\n", "limits.py")
    project.write("0", "limit.dat")
    top = """
        import os
        from limits import LIMIT
        LIMIT += int(open("limit.dat").read()) + int(os.environ.get("LIMIT", 0))
    """
    project.write(make_source("return x * x.sum().tolist() if LIMIT else -x", top=top))
    assert run_dry()[0].models[0].before.graph_breaks == 0

    if changed == "variable":
        monkeypatch.setenv("LIMIT", "1")
    else:
        project.write(
            *(("LIMIT = 1\n", "limits.py") if changed == "module" else ("1", "limit.dat"))
        )

    assert run_dry()[0].models[0].before.graph_breaks == 1


def test_a_cached_original_is_recorded_again_for_a_new_rewrite(project):
    project.write(make_source(BRANCH))
    assert not run_dry(ignore=["tensor-branch"])[0].rewrites

    assert run_dry()[0].rewrites[0].evidence


def test_a_corrupt_cache_is_ignored(project, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COMPILEFIX_CACHE_DIR", str(directory := tmp_path_factory.mktemp("cache")))
    project.write(make_source(BRANCH))
    expected = run_dry()[0]
    [path] = directory.glob("*.results")
    path.write_bytes(path.read_bytes()[:-9])

    assert run_dry() == (expected, True)


def test_without_forks_one_process_performs_the_jobs(project, tmp_path_factory, monkeypatch):
    log = tmp_path_factory.mktemp("log") / "process_ids"
    monkeypatch.setenv("COMPILEFIX_NO_FORK", "1")
    init = f"print(os.getpid(), file=open({str(log)!r}, 'a'), flush=True)"
    text = make_source(
        f"x = einops.rearrange(x, 'a b -> b a')\n{BRANCH}", init, top="import einops, os"
    )

    project.repair(text, jobs=1)

    process_ids = log.read_text().split()
    assert len(process_ids) >= 5
    assert len(set(process_ids)) == 1
