"""The error for a sound model that we cannot run."""


class UnsupportedModelError(ValueError):
    """The model needs an operator, an option or a type that dpprims does not have."""
