"""`prunekit llm`. `command` runs it from start to end.

`text` makes rows of tokens, `loading` gives the model, and `evaluation` measures it before and after.
"""
