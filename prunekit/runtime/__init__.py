"""What wraps a model or spreads it over processes, and the private parts of torch that this needs."""
