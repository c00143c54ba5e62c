"""The rules, in the stages in which they run."""

from __future__ import annotations

from dataclasses import dataclass

from onnxfuse.rules import (
    activation,
    attention,
    conv,
    gated,
    gemm,
    group_norm,
    joined_norms,
    norm,
    one_hot,
    product_flags,
    rotary,
    simplify,
    spectrogram,
    speed,
    weights,
)
from onnxfuse.rules.simplify import redundant, transposes
from onnxfuse.rules.skip import padding, row_attention, rows, stretch
from onnxfuse.targets import expand

SIMPLIFY = simplify.RULES
# A Transpose that moves into the middle of a pattern would hide it, so matching comes first.
FIRST_SIMPLIFY = tuple(each for each in SIMPLIFY if each is not transposes.undone_transpose)
# Each stage runs to a fixed point before the next, which builds on it.
RECOGNISE = (
    (*group_norm.RULES, *norm.RULES, *activation.RULES, *rotary.RULES),
    attention.RULES,
    (
        speed.query_scale,
        stretch.key_mask,
        one_hot.one_hot_product,
        *weights.RULES,
        conv.fold_pad,
        conv.fold_pad_into_pool,
        joined_norms.keep_apart,
    ),
)
# These run once the unread work is gone.
SCHEDULE = (
    (*speed.RULES, spectrogram.stft_conv, *gated.RULES, product_flags.of_gemm),
    (*gemm.EPILOGUES, conv.conv_activation),
    gemm.RULES,
)
# Rules whose gain depends on the machine and the inputs. `--tune` tries each switched off.
SPEED_CHOICES = ("row-attention", "padding", "residual-sum", "conv-2d", "stft-conv", "attention")
FINAL = (
    redundant.neutral_parameter,
    *weights.RULES,
    speed.residual_sum,
    *product_flags.RULES,
)


@dataclass(frozen=True)
class RuleInfo:
    name: str
    phase: str
    summary: str


def catalog() -> list[RuleInfo]:
    """Every rule that `--disable` takes, in the order in which they run."""
    found: dict[str, RuleInfo] = {}
    for each in (expand.unwanted, *SIMPLIFY):
        found.setdefault(each.name, RuleInfo(each.name, "simplify", each.summary))
    for each in (each for stage in (*RECOGNISE, *SCHEDULE, FINAL) for each in stage):
        phase = "fuse" if each.role == "fusion" else "simplify"
        found.setdefault(each.name, RuleInfo(each.name, phase, each.summary))
    skipping = (RuleInfo(m.NAME, "skip", m.SUMMARY) for m in (rows, padding, row_attention))
    return [*found.values(), *skipping]
