import pytest

from harness import contains_code, make_source

ONLY_THIS_RULE = {"select": ["boxed-size"]}
GATED = """
def gated(x, channels: torch.Tensor):
    half = channels[0]
    return x[:, :half].tanh() * x[:, half:].sigmoid()
"""
FORWARD = """
channels = torch.IntTensor([self.width])
for _ in range(2):
    x = gated(x, channels).repeat(1, 2)
return x
"""


def build_model(forward=FORWARD, top=GATED):
    return make_source(forward, "self.width = 2", top=top)


def test_an_annotated_function_declares_the_list(project):
    new = project.repair(build_model(), **ONLY_THIS_RULE)

    assert contains_code(new, "def gated(x, channels: List[int])")
    assert contains_code(new, "gated(x, [self.width])")
    assert "IntTensor" not in new


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            build_model(top=f"{GATED}\ndef other(x, n):\n    return gated(x, n)"),
            "was not observed to pass",
        ),
        (build_model(FORWARD.replace("return x", "return x, channels")), "has other uses"),
        (
            build_model(FORWARD.replace("    x = ", "    self.width = 2\n    x = ")),
            "may change before",
        ),
    ],
)
def test_a_tensor_that_is_still_needed_stays(project, text, reason):
    assert reason in project.get_decline_reasons(text, **ONLY_THIS_RULE)


def test_a_tensor_that_would_keep_a_float_stays(project):
    top = "RATIO = 1\n\ndef crop(x, sizes):\n    return x[:, : int(sizes[0] * sizes[1])] * 2"
    forward = "return crop(x, torch.tensor([x.shape[1], self.ratio]))"

    reason = project.get_decline_reasons(
        make_source(forward, "self.ratio = RATIO", top=top), **ONLY_THIS_RULE
    )

    assert "`self.ratio` may be a float" in reason
