"""For `fit_config=True`: which shapes a Hugging Face config can describe, and the proof that it does."""
