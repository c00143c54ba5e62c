"""Attention, found from its Softmax."""

from onnxfuse.rules.attention.fuse import attention
from onnxfuse.rules.attention.heads import grouped_heads, heads_in_batch, stretched_tokens
from onnxfuse.rules.attention.renormalised import renormalised
from onnxfuse.targets.attention_batches import unfolded

RULES = (attention, renormalised, grouped_heads, heads_in_batch, stretched_tokens, unfolded)
