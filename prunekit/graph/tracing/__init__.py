"""The first stage: run the model in a sandbox, and record its operators, shapes and MACs."""
