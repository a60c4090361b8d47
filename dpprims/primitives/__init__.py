"""The primitives. Each file holds the checks, formula and gradient rule of one, or of a few close relatives."""
