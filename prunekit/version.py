"""Here and not in the package's metadata, which a clone that is not installed lacks."""

__version__ = "0.2.0"
