"""The error for a valid model that dpprims cannot run."""


class UnsupportedModelError(ValueError):
    """The model needs an operator, an option or a type that dpprims does not have. Only loading raises this."""
