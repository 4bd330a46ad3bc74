from harness import contains_code, make_source


def test_the_compiled_branch_becomes_the_eager_one(project):
    text = make_source("return x * 2 if isinstance(x, torch.autograd.Variable) else x")
    assert contains_code(project.rewrite(text), "isinstance(x, torch.Tensor)")
