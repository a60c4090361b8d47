"""The kernels: one folder a family, one file a variant, and the language that they are written in."""
