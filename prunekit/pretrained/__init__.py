"""Hugging Face's formats: configs, saved key names, adapters and folders. Nothing here imports transformers early."""
