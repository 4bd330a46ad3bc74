from compilefix.rules.signatures.call_without_forward import EXAMPLE


def test_the_forward_of_another_base_of_a_subclass_is_not_hidden(project):
    text = f"{EXAMPLE}\n\nclass Scored(Error, nn.Linear):\n    pass\n"

    assert "inherit forward" in project.get_decline_reasons(text)
