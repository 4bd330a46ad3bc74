from harness import contains_code, make_source


def test_only_a_mask_that_torch_generated_is_declared_causal(project):
    forward = """
        causal = nn.Transformer.generate_square_subsequent_mask(3)
        return self.net(x, x, src_mask=bias, tgt_mask=causal)
    """
    init = "self.net = nn.Transformer(4, 2, 1, 1, 8, 0.0)"
    text = make_source(
        forward, init, params="x, bias", inputs="torch.randn(3, 2, 4), torch.randn(3, 3)"
    )
    text = project.repair(text)

    assert contains_code(text, "src_is_causal=False if torch.compiler.is_compiling() else None")
    assert contains_code(text, "tgt_is_causal=True")
