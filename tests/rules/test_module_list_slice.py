from harness import contains_code, make_source

ONLY = {"select": ["module-list-slice"]}
LAYERS = "self.depth = 2\nself.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))"


def test_an_iterated_slice_is_taken_from_a_plain_list(project):
    forward = """
    for layer in self.layers[: self.depth]:
        x = layer(x)
    backwards = self.layers[::-1]
    return [layer(y) for layer, y in zip(backwards, x)]
    """
    new = project.rewrite(make_source(forward, LAYERS), **ONLY)

    assert contains_code(new, "for layer in list(self.layers)[: self.depth]:")
    assert contains_code(new, "backwards = list(self.layers)[::-1]")


def test_a_slice_that_is_used_as_a_module_is_declined(project):
    text = make_source("self.layers[1:].eval()\nreturn x", LAYERS)

    assert "used as a module" in project.get_decline_reasons(text, validate=False, **ONLY)


def test_a_shadowed_list_is_not_called(project):
    text = make_source("return [m(x) for m in self.layers[1:]]", LAYERS, top="list = None")

    assert "another meaning" in project.get_decline_reasons(text, validate=False, **ONLY)
