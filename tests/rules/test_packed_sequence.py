import runpy

import pytest
import torch

from harness import contains_code, create_captured_model, make_source

TOP = "from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence"
FORWARD = """
    packed = pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
    outputs, state = self.rnn(packed)
    y, counts = pad_packed_sequence(outputs, batch_first=True, padding_value=-1.0)
    return y, counts, state
"""


def build_model(layer, forward=FORWARD):
    inputs = "torch.randn(2, 3, 3), torch.tensor([1, 2])"
    return make_source(forward, f"self.rnn = {layer}", top=TOP, params="x, lengths", inputs=inputs)


def test_by_default_only_export_takes_the_padded_batch(project):
    text = project.repair(build_model("nn.RNN(3, 2, nonlinearity='relu')"), targets=("export",))

    assert contains_code(text, "if torch.compiler.is_exporting() and type(self.rnn) is nn.RNN:")
    assert "allow_rnn" not in text


@pytest.mark.parametrize(
    "layer", ["nn.LSTM(3, 2, 2, bidirectional=True)", "nn.GRU(3, 2, bias=False)"]
)
def test_each_row_stops_at_its_length(project, layer):
    project.repair(build_model(layer), unsafe_fixes=True)
    new, old = create_captured_model(), runpy.run_path("model.py")["Net"]()
    old.load_state_dict(new.state_dict())
    x, lengths = torch.randn(4, 7, 3), torch.tensor([3, 6, 1, 5])
    x[:, 6] = torch.nan

    torch.testing.assert_close(new(x, lengths), old(x, lengths))
    with pytest.raises(RuntimeError, match="lengths are out of range"):
        new(x, lengths - 1)


def test_a_packed_sequence_whose_fields_are_read_is_left(project):
    forward = "packed = pack_padded_sequence(x, lengths.flip(0), True)\nreturn packed.data.sum()"

    assert "a use other than a layer" in project.get_decline_reasons(
        build_model("nn.GRU(3, 2)", forward)
    )
