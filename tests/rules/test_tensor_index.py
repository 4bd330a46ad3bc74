import pytest

from harness import contains_code, make_source


def test_reads_and_writes_become_gathers(project):
    forward = """
        column = x[0].argmax().item()
        marks = torch.zeros_like(x)
        marks[1, column] = 1
        return marks * x[1, column] + x[:, column].sum()
    """
    text = project.repair(make_source(forward))

    assert contains_code(text, "marks[1, column[None]] = 1")
    assert contains_code(text, "x[:, column[None]].squeeze(1)")


def test_a_view_that_is_written_is_left(project):
    forward = "y = x.clone()\nrow = y[x[:, 0].argmax()]\nrow.zero_()\nreturn y"
    assert "would miss a write" in project.get_decline_reasons(make_source(forward))


@pytest.mark.parametrize("write", ["y[0][3] = 9", "flat = y.view(-1)\nflat[3] = 9"])
def test_a_view_that_may_see_a_write_to_its_base_is_left(project, write):
    forward = f"y = x.clone()\nbest = y[0][x[0].argmax()]\n{write}\nreturn best * 2"
    text = make_source(forward, inputs="torch.arange(18.0).view(2, 9)")

    assert "would miss a write" in project.get_decline_reasons(text)
