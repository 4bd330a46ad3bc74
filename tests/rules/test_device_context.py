from harness import contains_code, make_source


def test_nested_factories_each_get_the_device(project):
    forward = """
        with torch.device(x.device):
            ramp = torch.arange(4) + torch.ones(4, device="cpu")
            table = torch.outer(torch.ones(2), ramp.float())
        return x * table
    """
    text = project.repair(make_source(forward))

    assert contains_code(text, 'torch.arange(4, device=x.device) + torch.ones(4, device="cpu")')
    assert contains_code(text, "torch.ones(2, device=x.device)")


def test_loops_and_comments_stay(project):
    forward = """
        with torch.device("cpu"):
            # One ramp for each step.
            ramps = []
            for _, step in enumerate((1, 2)):
                ramps.append(torch.arange(0, 4 * step, step))  # four each
            return x * torch.stack(ramps)
    """
    text = project.repair(make_source(forward))

    assert contains_code(text, "x): # One ramp for each step.\nramps = []")
    assert contains_code(text, 'step, step, device="cpu"))  # four each')


def test_a_factory_that_runs_after_the_block_is_declined(project):
    forward = 'with torch.device("meta"):\n    make = lambda: torch.ones(4)\nreturn x + make()'
    assert "elsewhere or later" in project.get_decline_reasons(make_source(forward), validate=False)


def test_a_block_that_calls_other_code_is_declined(project):
    forward = 'with torch.device("cpu"):\n    ramp = self.ramp()\nreturn x + ramp'
    assert "may create tensors itself" in project.get_decline_reasons(
        make_source(forward), validate=False
    )


def test_a_device_attribute_that_may_be_none_is_declined(project):
    forward = (
        "with torch.device(x.device):\n    y = torch.ones(4, device=self.device)\nreturn x + y"
    )

    assert "may be None" in project.get_decline_reasons(make_source(forward, "self.device = None"))
