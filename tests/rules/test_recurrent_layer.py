import runpy

import torch

from harness import make_source

TEXT = make_source("return self.rnn(x)[0]", "self.rnn = nn.LSTM(4, 3)")


def test_the_setting_is_opt_in(project):
    assert "--unsafe-fixes" in project.get_decline_reasons(TEXT)


def test_a_compiled_lstm_trains_on_inputs_without_gradients(project):
    project.repair(TEXT, unsafe_fixes=True)
    with torch._dynamo.config.patch(allow_rnn=False):
        net, (x,), _ = runpy.run_path(str(project.root / "model.py"))["example"]()
        compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
        actual, expected = (
            torch.autograd.grad(f(x).sum(), [*net.parameters()]) for f in (compiled, net)
        )

    torch.testing.assert_close(actual, expected)
