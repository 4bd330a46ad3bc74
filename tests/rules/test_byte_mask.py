from harness import make_source


def test_bytes_that_come_from_the_caller_are_declined(project):
    inputs = "torch.randn(4), torch.ones(4, dtype=torch.uint8)"
    text = make_source("return x[index].sum()", params="x, index", inputs=inputs)
    assert "may hold indices" in project.get_decline_reasons(text, select=("byte-mask",))
