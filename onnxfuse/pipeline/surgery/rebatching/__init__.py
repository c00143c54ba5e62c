"""Rewrites the constants that hold a model's old batch size.

It follows the batch from the inputs on, and each step is a guess. `RowsAlone` decides.
"""

from onnxfuse.pipeline.surgery.rebatching.walk import rebatch

__all__ = ["rebatch"]
