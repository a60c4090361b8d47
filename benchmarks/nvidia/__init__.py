"""Runs the GPU variants on an NVIDIA GPU, for want of an Intel one.

python -m benchmarks.nvidia.export BUNDLE   # where dpprims is installed
python -m benchmarks.nvidia.run BUNDLE      # where the GPU is; needs only CuPy and PyTorch
"""
