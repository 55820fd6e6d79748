"""Compile a recorded program to machine code with LLVM.

rules.py and layers.py say what each of PyTorch's operations is in the primitives of graph.py. tiles.py follows the
batch through those, stages.py cuts them where tiles must meet or torch must take over, kernels.py gives each stage its
memory, and lowering.py writes it as loops: element-wise work is fused, and shapes are constants.
"""
