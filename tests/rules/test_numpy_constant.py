from harness import make_source


def test_a_constant_that_may_be_combined_with_an_array_is_left(project):
    top = "import numpy as np\nGAIN = np.sqrt(2)\n\ndef scaled(t):\n    return t.numpy() * GAIN"
    text = make_source("return x * 2 if GAIN != 1 else x + 1", top=top)

    assert "numpy arrays" in project.get_decline_reasons(text, select=["numpy-constant"])


def test_a_constant_that_may_widen_a_float32_array_is_left(project):
    top = """
        import numpy as np
        GAIN = np.sqrt(2)

        def create_ramp(count):
            return np.arange(count, dtype=np.float32) * GAIN
    """
    text = make_source("return x * 2 if GAIN != 1 else x + 1", top=top)

    assert "numpy arrays" in project.get_decline_reasons(text, select=["numpy-constant"])
