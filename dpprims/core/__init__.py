"""What every call goes through: operands, checks, variant selection and the cache of prepared calls."""
