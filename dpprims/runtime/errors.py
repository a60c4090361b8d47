class CompileError(RuntimeError):
    """A kernel was refused, or the kernel compiler could not be installed or run."""
