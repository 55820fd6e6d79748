"""Compile a small ONNX graph to machine code with LLVM.

On a network of a few thousand weights, ONNX Runtime spends most of its time between operations. Here a
graph is one function: element-wise operations are fused, shapes are constants, and loops run along the batch.
"""
