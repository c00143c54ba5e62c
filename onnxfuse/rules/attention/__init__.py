"""Attention, found from its Softmax."""

from onnxfuse.rules.attention.fuse import attention
from onnxfuse.rules.attention.heads import grouped_heads, heads_in_batch

RULES = (attention, grouped_heads, heads_in_batch)
