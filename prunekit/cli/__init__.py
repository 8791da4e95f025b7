"""The command line: `prunekit inspect`, and `prunekit run`, which trains, prunes and compares an image classifier.

`main` parses the arguments and calls `inspecting` or `run`. Read `run` first, and then its steps in their order:
`config`, `setup` (which uses `data` and `models`), `job` (which uses `training`), `measuring` and `output`.
"""
