from harness import contains_code, make_source

ONLY = {"select": ["late-probe"]}
TOP = """
def is_compiling():
    if IS_RECENT:
        return torch.compiler.is_compiling()
    return False
IS_RECENT = True
"""


def test_a_wrapper_function_counts_as_a_probe(project):
    forward = "if (x == 0).all() and not is_compiling():\n    return x * 0\nreturn x * 2"

    assert contains_code(
        project.repair(make_source(forward, top=TOP), **ONLY), "not is_compiling() and (x == 0)"
    )


def test_a_step_that_captured_runs_would_skip_is_left(project):
    forward = "if x.sin_().any() and not is_compiling():\n    return x + 0\nreturn x * 1"

    assert "may not be safe" in project.get_decline_reasons(
        make_source(f"x = x + 1\n{forward}", top=TOP), **ONLY
    )


def test_a_version_flag_stays_in_front_of_the_probe(project):
    test = "IS_RECENT and (x == 0).all() and not torch.compiler.is_compiling()"
    new = project.repair(
        make_source(f"if {test}:\n    return x * 0\nreturn x * 2", top=TOP), **ONLY
    )

    assert contains_code(new, "IS_RECENT and not torch.compiler.is_compiling() and (x == 0).all()")
