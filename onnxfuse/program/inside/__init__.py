"""What runs inside the user's program. It needs only Python 3.8, numpy and onnxruntime.

The package is copied to a private folder under another name, so its imports are relative.
"""
