"""The labelled images that `prunekit run` trains and evaluates on.

Start with `splits`, which defines `Data`. `datasets` loads one by name, and `folders` builds one from image files with
the help of `layout`, `listing`, `images` and `workers`. `batches` turns it into a model's input.
"""
