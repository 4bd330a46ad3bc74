"""The layer table: which of torch's layers hold state, and which function each one calls."""

from dataclasses import dataclass
from typing import NamedTuple

NOT_LAYERS = frozenset(
    {"Module", "ModuleList", "ModuleDict", "DataParallel", "Buffer", "UninitializedBuffer"}
    | {"Parameter", "ParameterList", "ParameterDict", "UninitializedParameter"}
)
SEQUENTIAL = "torch.nn.Sequential"
EINOPS_LAYERS = frozenset({"einops.layers.torch.Rearrange", "einops.layers.torch.Reduce"})
BUFFERS = frozenset({"weight", "pos_weight"})
"""The arguments that a loss keeps in its `state_dict`."""


class SizeParameter(NamedTuple):
    """A constructor parameter that takes an int or a tuple, where the function takes a tuple."""

    name: str
    function_name: str
    repeat_count: int
    """The length of the tuple that an int stands for."""


@dataclass(frozen=True)
class Layer:
    """A layer of which a new instance computes a plain function of its input."""

    parameters: tuple[str, ...]
    """The constructor's parameters, in order."""
    function: str | None
    """Takes the same arguments under the same names, except `unused_parameters`."""
    is_stateless: bool = True
    """False if a stored instance would obey `eval()`, be trained or keep statistics."""
    unused_parameters: frozenset[str] = frozenset()
    fixed_arguments: tuple[tuple[str, str | bool | None], ...] = ()
    """The arguments that the layer always passes to `function`, as names and values."""
    size_parameter: SizeParameter | None = None


def _define_layer(
    function: str | None,
    parameters: str = "",
    *,
    is_stateless: bool = True,
    size_parameter: SizeParameter | None = None,
    **fixed_arguments: str | bool | None,
) -> Layer:
    """In `parameters`, the prefix `-` marks a parameter that `function` does not take."""
    names = tuple(name.lstrip("-") for name in parameters.split())
    unused_parameters = frozenset(name[1:] for name in parameters.split() if name.startswith("-"))
    qualified_name = (
        function if not function or "." in function else f"torch.nn.functional.{function}"
    )
    return Layer(
        names,
        qualified_name,
        is_stateless,
        unused_parameters,
        tuple(fixed_arguments.items()),
        size_parameter,
    )


def _define_dropout(function: str) -> Layer:
    return _define_layer(function, "p inplace", training=True, is_stateless=False)


def _define_spatial_layers(rank: int) -> dict[str, Layer]:
    padding = SizeParameter("padding", "pad", 2 * rank)
    window = "kernel_size stride padding"
    average = f"{window} ceil_mode count_include_pad" + " divisor_override" * (rank > 1)
    return {
        f"AvgPool{rank}d": _define_layer(f"avg_pool{rank}d", average),
        f"MaxPool{rank}d": _define_layer(
            f"max_pool{rank}d", f"{window} dilation return_indices ceil_mode"
        ),
        f"AdaptiveAvgPool{rank}d": _define_layer(f"adaptive_avg_pool{rank}d", "output_size"),
        f"AdaptiveMaxPool{rank}d": _define_layer(
            f"adaptive_max_pool{rank}d", "output_size return_indices"
        ),
        f"ZeroPad{rank}d": _define_layer("pad", "padding", size_parameter=padding),
        f"ConstantPad{rank}d": _define_layer("pad", "padding value", size_parameter=padding),
        f"ReflectionPad{rank}d": _define_layer(
            "pad", "padding", mode="reflect", size_parameter=padding
        ),
        f"ReplicationPad{rank}d": _define_layer(
            "pad", "padding", mode="replicate", size_parameter=padding
        ),
        f"Dropout{rank}d": _define_dropout(f"dropout{rank}d"),
        # Its function cannot detect an input without a batch axis, as the layer does.
        f"InstanceNorm{rank}d": _define_layer(None, "num_features eps momentum"),
        f"BatchNorm{rank}d": _define_layer(
            "batch_norm",
            "-num_features eps -momentum -affine -track_running_stats",
            running_mean=None,
            running_var=None,
            training=True,
            is_stateless=False,
        ),
    }


_REDUCTION_PARAMETERS = "size_average reduce reduction"
_CLASSIFICATION_PARAMETERS = "weight size_average ignore_index reduce reduction"
_NORMALIZED_SHAPE = SizeParameter("normalized_shape", "normalized_shape", 1)

LAYERS: dict[str, Layer] = {
    **_define_spatial_layers(1),
    **_define_spatial_layers(2),
    **_define_spatial_layers(3),
    "Identity": _define_layer(None),
    "Flatten": _define_layer(None, "start_dim end_dim"),
    "Unflatten": _define_layer(None, "dim unflattened_size"),
    "Softmax2d": _define_layer(None),
    "Sigmoid": _define_layer("torch.sigmoid"),
    "Tanh": _define_layer("torch.tanh"),
    "ReLU": _define_layer("relu", "inplace"),
    "ReLU6": _define_layer("relu6", "inplace"),
    "LeakyReLU": _define_layer("leaky_relu", "negative_slope inplace"),
    "ELU": _define_layer("elu", "alpha inplace"),
    "CELU": _define_layer("celu", "alpha inplace"),
    "SELU": _define_layer("selu", "inplace"),
    "SiLU": _define_layer("silu", "inplace"),
    "Mish": _define_layer("mish", "inplace"),
    "GELU": _define_layer("gelu", "approximate"),
    "GLU": _define_layer("glu", "dim"),
    "Hardsigmoid": _define_layer("hardsigmoid", "inplace"),
    "Hardswish": _define_layer("hardswish", "inplace"),
    "Hardtanh": _define_layer("hardtanh", "min_val max_val inplace"),
    "Hardshrink": _define_layer("hardshrink", "lambd"),
    "Softshrink": _define_layer("softshrink", "lambd"),
    "Tanhshrink": _define_layer("tanhshrink"),
    "Softsign": _define_layer("softsign"),
    "Softplus": _define_layer("softplus", "beta threshold"),
    "Threshold": _define_layer("threshold", "threshold value inplace"),
    "LogSigmoid": _define_layer("logsigmoid"),
    "Softmax": _define_layer("softmax", "dim"),
    "Softmin": _define_layer("softmin", "dim"),
    "LogSoftmax": _define_layer("log_softmax", "dim"),
    "Upsample": _define_layer(
        "interpolate", "size scale_factor mode align_corners recompute_scale_factor"
    ),
    "UpsamplingNearest2d": _define_layer("interpolate", "size scale_factor"),
    "UpsamplingBilinear2d": _define_layer(
        "interpolate", "size scale_factor", mode="bilinear", align_corners=True
    ),
    "PixelShuffle": _define_layer("pixel_shuffle", "upscale_factor"),
    "PixelUnshuffle": _define_layer("pixel_unshuffle", "downscale_factor"),
    "Unfold": _define_layer("unfold", "kernel_size dilation padding stride"),
    "Fold": _define_layer("fold", "output_size kernel_size dilation padding stride"),
    "LocalResponseNorm": _define_layer("local_response_norm", "size alpha beta k"),
    "CosineSimilarity": _define_layer("cosine_similarity", "dim eps"),
    "PairwiseDistance": _define_layer("pairwise_distance", "p eps keepdim"),
    "Dropout": _define_dropout("dropout"),
    "AlphaDropout": _define_layer("alpha_dropout", "p -inplace", training=True, is_stateless=False),
    "LayerNorm": _define_layer(
        "layer_norm",
        "normalized_shape eps -elementwise_affine -bias",
        is_stateless=False,
        size_parameter=_NORMALIZED_SHAPE,
    ),
    "RMSNorm": _define_layer(
        "rms_norm",
        "normalized_shape eps -elementwise_affine",
        is_stateless=False,
        size_parameter=_NORMALIZED_SHAPE,
    ),
    "GroupNorm": _define_layer(
        "group_norm", "num_groups -num_channels eps -affine", is_stateless=False
    ),
    "L1Loss": _define_layer("l1_loss", _REDUCTION_PARAMETERS),
    "MSELoss": _define_layer("mse_loss", _REDUCTION_PARAMETERS),
    "SmoothL1Loss": _define_layer("smooth_l1_loss", f"{_REDUCTION_PARAMETERS} beta"),
    "HuberLoss": _define_layer("huber_loss", "reduction delta"),
    "KLDivLoss": _define_layer("kl_div", f"{_REDUCTION_PARAMETERS} log_target"),
    "NLLLoss": _define_layer("nll_loss", _CLASSIFICATION_PARAMETERS),
    "CrossEntropyLoss": _define_layer(
        "cross_entropy", f"{_CLASSIFICATION_PARAMETERS} label_smoothing"
    ),
    "BCELoss": _define_layer("binary_cross_entropy", f"weight {_REDUCTION_PARAMETERS}"),
    "BCEWithLogitsLoss": _define_layer(
        "binary_cross_entropy_with_logits", f"weight {_REDUCTION_PARAMETERS} pos_weight"
    ),
    "SoftMarginLoss": _define_layer("soft_margin_loss", _REDUCTION_PARAMETERS),
    "MultiLabelSoftMarginLoss": _define_layer(
        "multilabel_soft_margin_loss", f"weight {_REDUCTION_PARAMETERS}"
    ),
    "MarginRankingLoss": _define_layer("margin_ranking_loss", f"margin {_REDUCTION_PARAMETERS}"),
    "HingeEmbeddingLoss": _define_layer("hinge_embedding_loss", f"margin {_REDUCTION_PARAMETERS}"),
    "CosineEmbeddingLoss": _define_layer(
        "cosine_embedding_loss", f"margin {_REDUCTION_PARAMETERS}"
    ),
    "TripletMarginLoss": _define_layer(
        "triplet_margin_loss", f"margin p eps swap {_REDUCTION_PARAMETERS}"
    ),
    "CTCLoss": _define_layer("ctc_loss", "blank reduction zero_infinity"),
}

RANDOM_WEIGHT_PREFIXES = (
    *("Linear", "Bilinear", "Conv", "Lazy", "Embedding"),
    *("RNN", "GRU", "LSTM", "MultiheadAttention", "Transformer"),
)
"""The prefixes of the names of layers with randomly initialised weights."""

MOVES = frozenset({"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "type"})
RETURNS_SELF = MOVES | {"train", "eval", "requires_grad_"}
"""The methods of `nn.Module` that return the module itself."""

ELEMENTWISE_LAYERS = frozenset(
    {"Identity", "ReLU", "LeakyReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Softplus"}
)
LAST_AXIS_LAYERS = frozenset({"Linear", "LayerNorm", "RMSNorm"})
"""They have weights, and compute each position of all other axes independently."""
PURE_LAYERS = (
    ELEMENTWISE_LAYERS
    | LAST_AXIS_LAYERS
    | {"Sequential", "Flatten", "Conv1d", "Conv2d", "Conv3d", "GroupNorm", "Softmax"}
    | {"MSELoss", "L1Loss", "SmoothL1Loss", "BCEWithLogitsLoss"}
)
"""A call modifies no state, draws no random numbers, and accepts all tensor values."""


def has_weights(layer: str | None) -> bool:
    """Return whether the class `layer` of `torch.nn` maps a tensor to a new float tensor."""
    name = layer or ""
    return name.startswith(("Linear", "Conv", "Embedding")) or "Norm" in name


def may_return_argument(layer: str | None) -> bool:
    return (layer or "").startswith(("Identity", "Dropout", "Flatten"))
