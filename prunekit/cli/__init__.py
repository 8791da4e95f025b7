"""The command line. `prunekit run` trains and prunes an image classifier, and `prunekit llm` prunes a language model.

`main` parses the arguments, with `flags` and `settings_file`, and calls `run`, `llm` or `inspecting`. Read `run` first,
and then its steps in their order: `config`, `setup` (which uses `data` and `models`), `job` (which uses `training`),
`measuring` and `output`.
"""
