"""Scoped hooks and running statistics, from backward passes or from forward passes alone."""
