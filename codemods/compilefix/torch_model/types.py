"""The qualified names of types, as the worker reports them."""

TENSOR = "torch.Tensor"
ARRAY = "numpy.ndarray"
MODULE_LIST = "torch.nn.modules.container.ModuleList"
SEQUENCES = ("builtins.list", "builtins.tuple", "torch.Size")
NUMBERS = ("builtins.int", "builtins.float")
PARAMETER_TYPES = ("torch.nn.Parameter", "torch.nn.parameter.Parameter")
TENSOR_FACTORIES = frozenset(
    f"torch.{name}"
    for name in (
        *("tensor", "as_tensor", "Tensor", "FloatTensor", "from_numpy"),
        *("zeros", "ones", "full", "eye", "arange", "rand", "randn"),
    )
)
