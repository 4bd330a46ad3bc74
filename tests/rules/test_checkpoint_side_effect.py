from compilefix.rules.signatures.checkpoint_side_effect import EXAMPLE
from harness import contains_code, make_source

TOP = "from torch.utils.checkpoint import checkpoint"
INNER = """\
    def inner(self, x):
        self.penalty = x.square().mean()
        return self.proj(x)

    def forward"""


def build_checkpointed_model(forward):
    return make_source(forward, "self.proj = nn.Linear(4, 4)", top=TOP).replace(
        "    def forward", INNER
    )


def test_every_caller_stores_the_value(project):
    forward = """
        if self.training:
            return checkpoint(self.inner, x, use_reentrant=False)
        y = self.inner(x)
        return y + self.penalty
    """
    text = project.repair(build_checkpointed_model(forward))

    assert contains_code(text, "result, self.penalty = checkpoint(")
    assert contains_code(text, "y, self.penalty = self.inner(x)")


def test_a_reentrant_checkpoint_is_left(project):
    text = build_checkpointed_model("return checkpoint(self.inner, x, use_reentrant=True)")
    assert "other gradients" in project.get_decline_reasons(text)


def test_an_int_that_is_written_to_a_new_attribute(project):
    text = EXAMPLE.replace("self.openness = gate.mean()", "self.openness = x.dim()")

    assert "y, self.openness = checkpoint(" in project.repair(text)


def test_a_reader_inside_the_checkpoint_counts_even_if_it_never_ran(project):
    reader = "    def normalize(self, x):\n        return x / self.penalty\n\n    def inner"
    text = build_checkpointed_model(
        "return checkpoint(self.inner, x, use_reentrant=False) + self.penalty"
    )
    text = text.replace("    def inner", reader).replace(
        "return self.proj(x)", "return self.normalize(x) if x.dim() == 5 else self.proj(x)"
    )

    assert "may use penalty inside the checkpoint" in project.get_decline_reasons(text)
