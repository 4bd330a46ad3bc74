from harness import make_source

TOP = "import time"


def test_compiled_runs_lose_the_time_only_with_unsafe_fixes(project):
    forward = "start = time.time()\ny = x * 2\nself.times.append(time.time() - start)\nreturn y"
    text = make_source(forward, "self.times = []", top=TOP)

    assert "no longer record the time" in project.get_decline_reasons(text)
    assert project.repair(text, unsafe_fixes=True).count("is_compiling") == 1


def test_a_time_that_affects_control_flow_is_declined(project):
    text = make_source("start = time.time()\nreturn x if start > 0 else -x", top=TOP)
    assert "does more with the time" in project.get_decline_reasons(text)
