"""The private boundary between torch and the compiled kernels."""
