"""Settings of Dynamo that a file turns on when it is imported."""

from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.templates import VerbatimStatement, build_name
from compilefix.transforms.draft import Draft

PUBLIC_SETTINGS = (
    "capture_scalar_outputs",
    "capture_dynamic_output_shape_ops",
    "allow_unspec_int_on_nn_module",
)
"""Those with an alias in `torch.compiler.config`."""


def enable_dynamo_setting(draft: Draft, setting: str, since: tuple[int, int], comment: str) -> None:
    draft.require_torch(since, f"Dynamo has no {setting}")
    for module in draft.scope.project.find_code(rf"\b{setting}\s*=\s*False"):
        raise RewriteDeclinedError(f"{module.path.name} turns {setting} off")
    draft.allow(Allowance.GLOBAL_SETTING)
    is_public = setting in PUBLIC_SETTINGS and draft.min_torch >= (2, 15)
    config = build_name("torch.compiler.config" if is_public else "torch._dynamo.config")
    draft.add_top_level_code([VerbatimStatement(f"# {comment}"), t"{config}.{setting} = True"])


def capture_dynamic_shapes(draft: Draft) -> str:
    comment = "Lets torch.compile keep tensors whose size depends on the data in its graph."
    enable_dynamo_setting(draft, "capture_dynamic_output_shape_ops", (2, 1), comment)
    draft.allow(Allowance.ASSUMED_SIZES)
    return "a Dynamo setting captures sizes that depend on the data"


def capture_scalars(draft: Draft) -> str:
    comment = "Lets torch.compile trace through .item()."
    enable_dynamo_setting(draft, "capture_scalar_outputs", (2, 3), comment)
    draft.allow(Allowance.ASSUMED_SIZES)
    return "a Dynamo setting traces through the conversion"
