"""Attention, found from its Softmax."""

from onnxfuse.rules.attention.fuse import attention
from onnxfuse.rules.attention.heads import grouped_heads, heads_in_batch
from onnxfuse.rules.attention.renormalised import renormalised

RULES = (attention, renormalised, grouped_heads, heads_in_batch)
