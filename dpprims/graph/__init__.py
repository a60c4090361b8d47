"""Whole functions. A trace records primitives in a graph; passes simplify it; it is lowered, fused and replayed."""
