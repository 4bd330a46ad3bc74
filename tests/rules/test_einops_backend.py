import subprocess
import sys

from harness import contains_code, make_source

ONLY = {"select": ["einops-backend"]}
STATIC = {"validate": False, **ONLY}
CALL = 'return rearrange(x, "a b -> b a")'
IMPORT = "from einops import rearrange"


def test_the_backend_loads_with_the_model_and_not_with_the_file(project):
    project.rewrite(make_source(CALL, None, top=IMPORT), **ONLY)
    loaded = "print('einops._torch_specific' in sys.modules)"
    script = f"import sys, model; {loaded}; model.Net(); {loaded}"

    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]


def test_an_import_moves_out_of_forward(project):
    new = project.rewrite(make_source(f"{IMPORT}\n{CALL}"), **ONLY)

    assert f"\n{IMPORT}\n" in new
    assert contains_code(new, f"def forward(self, x):\n{CALL}")
    assert "        import einops.layers.torch" in new


def test_registration_moves_to_the_constructor(project):
    allow = "from einops._torch_specific import allow_ops_in_compiled_graph"
    top = f"{IMPORT}\n{allow}\n\nallow_ops_in_compiled_graph()"
    new = project.rewrite(make_source(CALL, top=top), **ONLY)

    assert contains_code(new, f"super().__init__()\n{allow}\nallow_ops_in_compiled_graph()")
    assert "allow_ops" not in new.split("class Net")[0]


def test_a_helper_is_owned_by_the_modules_that_call_it(project):
    top = f"{IMPORT}\n\n\ndef flip(x):\n    {CALL}"

    assert "        import einops.layers" in project.rewrite(
        make_source("return flip(x)", top=top), **STATIC
    )


def test_without_an_owner_the_file_loads_the_backend(project):
    text = f"import torch\n{IMPORT}\n\n\n@torch.compile\ndef flip(x):\n    {CALL}\n"

    assert "\nimport einops.layers.torch" in project.rewrite(text, **STATIC)


def test_an_optional_einops_stays_optional(project):
    top = f"try:\n    {IMPORT}\nexcept ImportError:\n    rearrange = None"

    assert "optional dependency" in project.get_decline_reasons(
        make_source(CALL, top=top), **STATIC
    )


def test_an_import_after_an_early_return_is_left(project):
    forward = """
    if not self.has_patches:
        return x
    from einops import rearrange
    return rearrange(x, "b c -> c b")
    """
    text = make_source(forward, "self.has_patches = True")

    assert "optional dependency" in project.get_decline_reasons(text, validate=False)


def test_an_import_that_the_top_level_may_skip_stays_in_the_function(project):
    forward = 'from einops import rearrange\nreturn rearrange(x, "b c -> c b")'
    text = make_source(
        forward, top="import os\nif os.getenv('PATCHES'):\n    from einops import rearrange"
    )

    assert "optional dependency" in project.get_decline_reasons(text, validate=False)


def test_an_import_stays_in_forward_if_another_model_does_without_einops(project):
    forward = 'from einops import rearrange\nreturn rearrange(x, "b c -> c b")'
    text = make_source(forward, top="class Plain(nn.Linear):\n    pass")

    assert "may be used without einops" in project.get_decline_reasons(text, **STATIC)
