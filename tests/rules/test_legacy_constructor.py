from harness import contains_code, make_source


def test_each_form_keeps_its_dtype(project):
    forward = """
        whole = torch.Tensor([np.int64(n) for n in range(4)])
        mixed = torch.DoubleTensor([1, x[0, 0], x[1, :1], 0.5])
        blank = x.data.new().resize_(2, 4).zero_()
        return whole, mixed, blank
    """
    text = project.repair(make_source(forward, top="import numpy as np"))

    assert contains_code(text, "dtype=torch.get_default_dtype()")
    assert contains_code(text, "torch.as_tensor(value, dtype=torch.float64,")
    assert contains_code(text, "x.new_empty((2, 4))")


def test_a_project_that_changes_the_default_device_is_declined(project):
    project.write("import torch\n\ntorch.set_default_device('cuda')\n", "train.py")
    text = make_source("return x * torch.Tensor([x.mean(), x.std()]).sum()")

    assert "another device" in project.get_decline_reasons(text, examples=["model.py:example"])
