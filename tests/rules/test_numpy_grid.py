from harness import make_source


def test_a_grid_of_floats_is_left(project):
    forward = """
    grid = np.mgrid[0.0 : x.shape[0], 0.0 : x.shape[1]]
    grid *= self.stride
    return x + torch.from_numpy(grid).float()
    """
    text = make_source(forward, "self.stride = 1", top="import numpy as np")

    assert "count from zero" in project.get_decline_reasons(text, select=["numpy-grid"])
