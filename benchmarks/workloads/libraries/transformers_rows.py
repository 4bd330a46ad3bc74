"""Tiny transformers modules whose source has blockers of capture."""

import torch
import transformers

REWRITE = ["transformers"]


def example_longformer():
    config = transformers.LongformerConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=37,
        attention_window=4,
    )
    model = transformers.LongformerModel(config).eval()
    mask = torch.zeros(2, 16, dtype=torch.long)
    mask[:, 0] = 1
    return model, (torch.randint(3, 99, (2, 16)),), {"global_attention_mask": mask}


def example_big_bird():
    config = transformers.BigBirdConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=37,
        block_size=4,
        num_random_blocks=1,
        max_position_embeddings=64,
    )
    model = transformers.BigBirdModel(config).eval()
    return model, (torch.randint(3, 99, (1, 32)),), {}


def example_reformer():
    config = transformers.ReformerConfig(
        vocab_size=99,
        hidden_size=32,
        attention_head_size=8,
        num_attention_heads=2,
        feed_forward_size=32,
        attn_layers=["lsh"],
        axial_pos_embds=False,
        max_position_embeddings=64,
        lsh_attn_chunk_length=4,
        num_buckets=4,
        use_cache=False,
    )
    model = transformers.ReformerModel(config).eval()
    return model, (torch.randint(3, 99, (2, 16)),), {}


def example_xlm():
    config = transformers.XLMConfig(vocab_size=99, emb_dim=32, n_layers=1, n_heads=2)
    model = transformers.XLMModel(config).eval()
    return model, (torch.randint(3, 99, (2, 8)),), {}


def example_jetmoe():
    config = transformers.JetMoeConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_key_value_heads=2,
        kv_channels=8,
        intermediate_size=37,
        num_local_experts=4,
        use_cache=False,
    )
    model = transformers.JetMoeModel(config).eval()
    return model, (torch.randint(3, 99, (2, 8)),), {}


def example_opt_layerdrop():
    config = transformers.OPTConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        ffn_dim=37,
        layerdrop=0.1,
        use_cache=False,
    )
    model = transformers.OPTModel(config).train()
    return model, (torch.randint(3, 99, (2, 8)),), {}


def example_vilt():
    config = transformers.ViltConfig(
        vocab_size=99,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=37,
        image_size=32,
        patch_size=8,
    )
    model = transformers.ViltModel(config).eval()
    return (
        model,
        (torch.randint(3, 99, (2, 8)),),
        {"pixel_values": torch.randn(2, 3, 32, 32)},
    )


def example_vits():
    config = transformers.VitsConfig(
        vocab_size=99,
        hidden_size=16,
        num_hidden_layers=1,
        ffn_dim=16,
        flow_size=16,
        spectrogram_bins=8,
        upsample_initial_channel=16,
        upsample_rates=[2],
        upsample_kernel_sizes=[4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        prior_encoder_num_flows=1,
        prior_encoder_num_wavenet_layers=1,
        posterior_encoder_num_wavenet_layers=1,
        duration_predictor_num_flows=2,
        depth_separable_num_layers=1,
    )
    model = transformers.VitsModel(config).eval()
    return model, (torch.randint(3, 99, (1, 8)),), {}


def example_idefics3():
    config = transformers.Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": 100,
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 37,
            "pad_token_id": 0,
        },
        vision_config={
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 37,
            "image_size": 16,
            "patch_size": 4,
        },
        image_token_id=99,
        pad_token_id=0,
    )
    model = transformers.Idefics3Model(config).eval()
    ids = torch.randint(3, 99, (1, 8))
    ids[:, 1:5] = 99
    return (
        model,
        (ids,),
        {"pixel_values": torch.randn(1, 1, 3, 16, 16), "use_cache": False},
    )


def example_qwen2_vl():
    text = {
        "vocab_size": 103,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 37,
        "num_key_value_heads": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [2, 3, 3],
        },
    }
    vision = {
        "depth": 1,
        "embed_dim": 16,
        "hidden_size": 32,
        "num_heads": 2,
        "patch_size": 4,
    }
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=99)
    model = transformers.Qwen2VLModel(config).eval()
    ids = torch.randint(3, 99, (1, 8))
    ids[:, 1:5] = 99
    return (
        model,
        (ids,),
        {
            "pixel_values": torch.randn(16, 96),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == 99).int(),
            "use_cache": False,
        },
    )


def example_yolos_loss():
    config = transformers.YolosConfig(
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=37,
        image_size=[32, 32],
        patch_size=8,
        num_detection_tokens=5,
        num_labels=3,
    )
    model = transformers.YolosForObjectDetection(config).eval()
    labels = [
        {
            "class_labels": torch.randint(0, 3, (2,)),
            "boxes": torch.randn(2, 4).sigmoid(),
        }
    ]
    return model, (torch.randn(1, 3, 32, 32),), {"labels": labels}
