"""Plots, the HTML report and memory measurements."""
