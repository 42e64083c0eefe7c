"""Where a raw PyTorch operator departs from what its header implies.

A new operator needs no entry. The rules are in docs/extending.md.
"""

from dataclasses import dataclass, field

from abi.operators import Form


@dataclass(frozen=True)
class Departure(Form):
    """Of a forward operator and its backward operator together. Strings list fields."""

    # Expressions that allocate an output or replace an input, from stepfuse.torch._runtime.outputs.
    special: dict[str, str] = field(default_factory=dict)
    passes_on: str = ""  # the input whose gradient can be dy itself
    own_backward: bool = False  # the backward operator is written by hand


DEPARTURES = {
    "add_rms_norm_forward": Departure(
        "rms_norm_forward", without="scale shift amax", required="residual sum", own_backward=True
    ),
    "clip_factor": Departure(without="step"),
    "cross_entropy_forward": Departure(without="dlogits"),
    "gated_residual_forward": Departure(passes_on="residual"),
    "group_norm_forward": Departure(
        special={
            "y": "outputs.empty_in_layout_of(x)",
            "dy": "outputs.in_layout_of(x, dy)",
            "dx": "outputs.empty_in_layout_of(x) if wanted[0] else None",
        }
    ),
    "linear_cross_entropy_forward": Departure(without="lse int8_dweight"),
    "matmul": Departure(without="transpose_a transpose_b"),
    "modulate_forward": Departure(
        special={"dx": "empty_as(dy, wanted[0] and scale is not None)"}, passes_on="x"
    ),
    "multi_token_attention_forward": Departure(
        special={
            "y": "outputs.empty_convolved("
            "scores, weight, stride_height, padding_height, dilation_height)"
        }
    ),
    "rms_norm_forward": Departure(without="residual sum amax"),
}

# These are written by hand, from a generated tuple of their options.
OPTIONS_ONLY = ("adamw", "fill", "rope_table")
# Hand-written operators launch these: heads on views of their tensors, and 8 bits as layers' steps.
NOT_GENERATED = (
    *("rope_forward", "qk_norm_rope_forward", "sdpa_forward"),
    *("abs_max", "fp8_quantize", "fp8_swiglu_forward", "scaled_matmul"),
    *("int8_linear_forward", "int8_matmul", "int8_quantize", "int8_rms_norm"),
    *("int8_swiglu_forward", "int8_lora_linear_forward", "lora_linear_forward"),
)
# These need no scratch, so a call saves the time of asking for its size.
NO_WORKSPACE = (
    *("conv_rot_dequantize", "conv_rot_quantize", "gated_residual_forward"),
    *("layer_norm_forward", "modulate_forward", "rms_norm_forward"),
)
