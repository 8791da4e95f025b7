"""Trace a model, and group the channels that must shrink together."""
