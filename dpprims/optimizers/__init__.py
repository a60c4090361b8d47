"""The optimizers, and the update rules that fuse into the kernels of the weight gradients."""
