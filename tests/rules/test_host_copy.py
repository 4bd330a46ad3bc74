import pytest

from harness import contains_code, make_source

ONLY = {"select": ["host-copy"]}


def test_tensors_are_created_on_the_device(project):
    forward = """
    a = torch.zeros(x.shape[0], 4).to(x.device)
    b = torch.ones(4).type_as(x)
    c = torch.arange(x.size(1)).to(x.device)
    d = torch.eye(4).long().to(device=x.device)
    return x + a + b + c + d[0]
    """
    new = project.rewrite(make_source(forward), **ONLY)

    assert contains_code(new, "a = torch.zeros(x.shape[0], 4, device=x.device)\n")
    assert contains_code(new, "b = torch.ones(4, dtype=x.dtype, device=x.device)\n")
    assert contains_code(new, "c = torch.arange(x.size(1), device=x.device)\n")
    assert contains_code(new, "d = torch.eye(4, device=x.device).long()\nreturn")


def test_a_copy_that_also_converts_is_declined(project):
    text = make_source("return x + torch.tensor(self.table).to(device=x.device, dtype=x.dtype)")

    assert "also converted" in project.get_decline_reasons(text, validate=False, **ONLY)


def test_a_call_of_cuda_becomes_a_device_argument(project):
    new = project.rewrite(make_source("return x + torch.ones(4).cuda()"), validate=False, **ONLY)

    assert contains_code(new, 'torch.ones(4, device="cuda")')


@pytest.mark.parametrize(
    "expression",
    [
        "torch.randn(4).to(x.device)",
        "torch.linspace(0, 1, 4).to(x.device)",
        "torch.arange(0, 1, 0.25).to(x.device)",
        "torch.zeros(4, requires_grad=True).to(x.device)",
        "torch.zeros(1).expand(4).to(x.device)",
        "torch.zeros(4).to(torch.float16)",
        "torch.zeros(4, dtype=torch.float64).float().to(x.device)",
    ],
)
def test_a_tensor_that_would_differ_on_a_device_is_no_finding(project, expression):
    assert not project.check(make_source(f"return x + {expression}"), **ONLY).findings
