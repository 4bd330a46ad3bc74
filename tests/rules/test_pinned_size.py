import runpy

import torch

from harness import make_source


def test_the_exported_batch_size_can_vary(project):
    forward = """
        rows = x.reshape(-1, 2)
        batch = int(rows.shape[0] / 2)
        return rows.view(batch, -1) + x.new_ones(len(x), 1) + x.view(int(x.size(0)), -1)
    """
    project.rewrite(make_source(forward, inputs="torch.randn(3, 4)"))
    net, args, _ = runpy.run_path(str(project.root / "model.py"))["example"]()
    exported = torch.export.export(net, args, dynamic_shapes=({0: torch.export.Dim("batch")},))

    assert exported.module()(torch.randn(7, 4)).shape == (7, 4)


def test_the_length_of_what_may_be_a_list_is_left(project):
    assert not project.apply(make_source("return torch.ones(len(x))")).rewrites


def test_an_attribute_named_shape_may_hold_floats(project):
    text = make_source("return x.view(int(self.shape[0]), -1)", "self.shape = (4, 2)")

    assert not project.apply(text).rewrites
