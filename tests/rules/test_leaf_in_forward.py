from harness import contains_code, make_source

INIT = "self.proj = nn.Linear(4, 4)"


def test_unread_gradients_are_omitted_from_compiled_runs(project):
    forward = """
        mask = torch.ones(4)
        mask.requires_grad = False
        shift = nn.Parameter(torch.ones(4))
        return self.proj(x * mask + shift)
    """
    text = project.repair(make_source(forward, INIT), unsafe_fixes=True)

    assert contains_code(text, "mask.requires_grad_(False)")
    assert contains_code(text, ".detach().requires_grad_(not torch.compiler.is_compiling())")


def test_a_project_that_reads_gradients_is_declined(project):
    project.write("def get_gradient(t):\n    return t.grad\n", "probe.py")
    text = make_source("return self.proj(x + torch.ones(4, requires_grad=True))", INIT)
    assert "may read the tensor's gradient" in project.get_decline_reasons(text, validate=False)


def test_stored_and_returned_leaves_are_declined(project):
    forward = (
        "self.scale = nn.Parameter(torch.ones(4))\nreturn torch.tensor(0.0, requires_grad=True)"
    )
    reasons = project.get_decline_reasons(make_source(forward))

    assert "outlives the call" in reasons
    assert "may call backward()" in reasons


def test_a_parameter_that_another_caller_registers_is_declined(project):
    top = """
        HAS_BIAS = False

        def freeze_tensor(tensor):
            return nn.Parameter(tensor.clone().detach(), requires_grad=False)
    """
    init = "if HAS_BIAS:\n    self.bias = freeze_tensor(torch.zeros(4))"
    text = make_source("return x * freeze_tensor(x.mean(0))", init, top=top)

    assert "outlives the call" in project.get_decline_reasons(text)


def test_a_parameter_that_is_stored_in_a_tuple_assignment_is_declined(project):
    forward = """
        gain = nn.Parameter(x.detach().mean(0), requires_grad=False)
        if self.options["keep"]:
            self.gain, self.is_ready = gain, True
        return x * gain
    """
    text = make_source(forward, "self.options = {'keep': False}")

    assert "outlives the call" in project.get_decline_reasons(text)
