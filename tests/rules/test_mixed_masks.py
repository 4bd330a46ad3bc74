import torch

from harness import assert_same_results, make_source

ONLY = {"select": ["mixed-masks"]}
FORWARD = "return self.attend(x, x, x, key_padding_mask=padding, attn_mask=bias)[0]"
SIGNATURE = {
    "params": "x, bias, padding",
    "inputs": "torch.randn(3, 2, 4), torch.randn(3, 3), torch.eye(2, 3).bool()",
}


def test_padding_masks_of_either_dtype_keep_their_meaning(project):
    text = make_source(FORWARD, "self.attend = nn.MultiheadAttention(4, 2)", **SIGNATURE)
    new = project.repair(text, **ONLY)

    for padding in (torch.eye(2, 3).flip(1).bool(), torch.randn(2, 3)):
        assert_same_results(text, new, (torch.randn(3, 2, 4), torch.randn(3, 3), padding))


def test_a_layer_that_a_setting_chooses_is_declined(project):
    init = "self.attend = nn.MultiheadAttention(4, 2) if self.training else None"

    assert "may be another layer" in project.get_decline_reasons(
        make_source(FORWARD, init, **SIGNATURE), **ONLY
    )
