"""The operator table: the traits of each torch operator, by its Python name.

The generated `schemas` give aliasing, randomness, pointwise operators and data-dependent sizes. The
overlay adds Python spellings, derivatives and result dtypes, and replaces the schema's entry.
"""

import functools
from enum import Flag, auto

from compilefix.torch_model import schemas


class Trait(Flag):
    NONE = 0
    PURE = auto()
    """Modifies nothing and draws no random numbers."""
    TOTAL = auto()
    """Raises for no tensor values, provided that shapes and dtypes fit."""
    RANDOM = auto()
    MAY_ALIAS = auto()
    """The result may share memory with the first operand."""
    DYNAMIC_SHAPE = auto()
    RETURNS_TENSOR = auto()

    POINTWISE = auto()
    CAST = auto()
    LIKE = auto()
    """Takes only the shape and the options of its operand, as `zeros_like` does."""
    RESHAPE = auto()
    REDUCTION = auto()
    AXIS_WISE = auto()
    """Mixes the elements along an axis, and keeps that axis."""
    FACTORY = auto()
    METADATA = auto()
    LOSS = auto()
    MATRIX_PRODUCT = auto()
    NEEDS_ELEMENTS = auto()
    """Raises for an empty axis."""

    BOOLEAN_RESULT = auto()
    INDEX_RESULT = auto()
    FLOAT_RESULT = auto()
    KEEPS_DTYPE = auto()
    """Floating-point operands of one dtype give that dtype, also under autocast."""
    EXACT = auto()
    """Integer or boolean operands give such a result."""

    FINITE_DERIVATIVE = auto()
    """A zero cotangent gives zero gradients for all operand values, including inf and NaN."""
    NO_GRADIENT = auto()


_FUNCTION = Trait.PURE | Trait.RETURNS_TENSOR
_TOTAL = _FUNCTION | Trait.TOTAL
_POINTWISE = _TOTAL | Trait.POINTWISE
_PIECEWISE_LINEAR = _POINTWISE | Trait.FINITE_DERIVATIVE | Trait.KEEPS_DTYPE | Trait.EXACT
_CAST = _POINTWISE | Trait.CAST | Trait.FINITE_DERIVATIVE | Trait.MAY_ALIAS
_REDUCTION = _TOTAL | Trait.REDUCTION
_EXTREMUM = _REDUCTION | Trait.NEEDS_ELEMENTS | Trait.EXACT
_FACTORY = _TOTAL | Trait.FACTORY | Trait.NO_GRADIENT | Trait.EXACT
_REARRANGEMENT = _TOTAL | Trait.FINITE_DERIVATIVE

OVERLAY: list[tuple[Trait, str]] = [
    (_CAST | Trait.EXACT, "long int bool byte to type type_as as_tensor contiguous"),
    (_CAST | Trait.FLOAT_RESULT, "float double half bfloat16"),
    (_CAST | Trait.EXACT, "cpu cuda"),
    (_PIECEWISE_LINEAR | Trait.CAST, "clone"),
    (_PIECEWISE_LINEAR | Trait.MAY_ALIAS | Trait.NO_GRADIENT, "detach data"),
    (
        _PIECEWISE_LINEAR,
        "add sub neg abs clamp clip clamp_min clamp_max relu relu6 leaky_relu where masked_fill"
        " maximum minimum nan_to_num",
    ),
    (_PIECEWISE_LINEAR | Trait.NO_GRADIENT, "sign floor ceil round"),
    (
        _POINTWISE | Trait.BOOLEAN_RESULT | Trait.EXACT,
        "compare eq ne lt le gt ge isnan isinf isfinite isclose logical_and logical_or logical_not"
        " logical_xor isposinf isneginf signbit",
    ),
    (_POINTWISE | Trait.EXACT, "invert bitwise"),
    (_POINTWISE | Trait.KEEPS_DTYPE | Trait.EXACT, "mul floor_divide remainder"),
    (_POINTWISE | Trait.KEEPS_DTYPE, "div"),
    (_POINTWISE | Trait.KEEPS_DTYPE | Trait.FLOAT_RESULT, "tanh sigmoid gelu silu sin cos sqrt"),
    (_POINTWISE, "square pow"),
    (
        _POINTWISE | Trait.FLOAT_RESULT,
        "softplus elu logsigmoid atan erf true_divide rsqrt reciprocal exp expm1 log log1p log2"
        " log10 tan asin acos atan2 sinh cosh atanh logit xlogy lerp",
    ),
    (_FACTORY | Trait.POINTWISE | Trait.LIKE, "zeros_like ones_like full_like"),
    (_FACTORY, "zeros ones full eye arange tensor new_zeros new_ones new_full new_tensor"),
    (
        _REARRANGEMENT | Trait.RESHAPE | Trait.MAY_ALIAS | Trait.EXACT,
        "basic_index view view_as reshape reshape_as flatten squeeze unsqueeze transpose permute t"
        " T mT expand expand_as",
    ),
    (_REARRANGEMENT | Trait.EXACT, "cat stack flip roll repeat tril triu pad"),
    (_REARRANGEMENT | Trait.DYNAMIC_SHAPE, "mask_index"),
    (_REDUCTION | Trait.FINITE_DERIVATIVE | Trait.EXACT, "sum"),
    (_REDUCTION | Trait.FINITE_DERIVATIVE | Trait.FLOAT_RESULT, "mean"),
    (_REDUCTION | Trait.FLOAT_RESULT, "std var norm vector_norm logsumexp"),
    (_REDUCTION, "prod"),
    (_REDUCTION | Trait.EXACT, "any all"),  # they give uint8 for uint8
    (_REDUCTION | Trait.INDEX_RESULT | Trait.EXACT, "count_nonzero"),
    (_EXTREMUM | Trait.FINITE_DERIVATIVE, "max min"),
    (_EXTREMUM, "amax amin"),
    (_EXTREMUM | Trait.INDEX_RESULT, "argmax argmin"),
    (
        _TOTAL | Trait.AXIS_WISE | Trait.FLOAT_RESULT,
        "softmax log_softmax normalize cosine_similarity",
    ),
    (_TOTAL | Trait.AXIS_WISE | Trait.FINITE_DERIVATIVE, "cumsum"),
    (
        _TOTAL | Trait.LOSS | Trait.FLOAT_RESULT,
        "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits",
    ),
    (_FUNCTION | Trait.FLOAT_RESULT, "binary_cross_entropy cross_entropy nll_loss"),
    (_TOTAL | Trait.MATRIX_PRODUCT, "matmul mm bmm dot linear"),
    (_TOTAL | Trait.MATRIX_PRODUCT | Trait.MAY_ALIAS, "einsum"),
    (
        Trait.PURE | Trait.TOTAL | Trait.METADATA | Trait.NO_GRADIENT | Trait.EXACT,
        "shape ndim dtype device size dim numel nelement",
    ),
    (_TOTAL | Trait.DYNAMIC_SHAPE | Trait.INDEX_RESULT | Trait.EXACT, "nonzero argwhere"),
    (Trait.PURE | Trait.DYNAMIC_SHAPE | Trait.EXACT, "unique unique_consecutive"),
    (_FUNCTION, "diag"),
    (_POINTWISE | Trait.MAY_ALIAS, "conj_physical"),
    (Trait.PURE | Trait.MAY_ALIAS, "dequantize"),
    (_FUNCTION | Trait.LIKE | Trait.NO_GRADIENT, "empty_like"),
    (_FUNCTION | Trait.DYNAMIC_SHAPE, "repeat_interleave"),
    (Trait.PURE | Trait.EXACT, "item tolist"),
    (Trait.PURE, "equal allclose"),
    (Trait.MAY_ALIAS, "numpy from_numpy asarray Variable"),
    # The Python function has effects that its schema does not declare, or the schema has no tag.
    (
        Trait.NONE,
        "embedding batch_norm_update_stats batch_norm_gather_stats cudnn_batch_norm"
        " batch_norm_gather_stats_with_counts miopen_batch_norm from_file empty"
        " resize resize_as new_empty fractional_max_pool2d fractional_max_pool3d",
    ),
    (Trait.RANDOM, "dropout1d dropout2d dropout3d gumbel_softmax seed manual_seed"),
    (_FUNCTION, "fmod mvlgamma"),
]
"""`compare`, `bitwise`, `invert`, `basic_index` and `mask_index` name Python's operators."""

INDEX_OPERAND_POSITIONS = dict.fromkeys(
    ("gather", "scatter", "scatter_add", "index_add", "index_select", "index_copy", "index_fill"), 2
)
"""The operand that has to be an integer tensor. A method's receiver is operand 0."""


def get_traits(name: str | None) -> Trait:
    return _build_table().get(name or "", Trait.NONE)


def has_trait(name: str | None, traits: Trait) -> bool:
    """Return whether the operator `name` has at least one of `traits`."""
    return bool(get_traits(name) & traits)


def is_in_place(name: str | None) -> bool:
    return name is not None and name.endswith("_") and not name.endswith("__")


@functools.cache
def _build_table() -> dict[str, Trait]:
    table: dict[str, Trait] = {}
    for traits, names in [
        (_FUNCTION, schemas.RETURN_TENSOR),
        (Trait.PURE, schemas.RETURN_OTHER),
        (Trait.MAY_ALIAS, schemas.VIEWS),
        (Trait.DYNAMIC_SHAPE, schemas.DYNAMIC_SHAPE),
        (Trait.RANDOM, schemas.RANDOM),
    ]:
        for name in names.split():
            table[name] = table.get(name, Trait.NONE) | traits
    for name in schemas.POINTWISE.split():
        if Trait.RETURNS_TENSOR in table[name]:
            table[name] |= Trait.POINTWISE | Trait.TOTAL
    return table | {name: traits for traits, names in OVERLAY for name in names.split()}
