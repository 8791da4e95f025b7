"""Connects the pruner to other libraries. Each integration stands alone, so read only the one that you need.

`lightning.py`, `ultralytics.py` and `huggingface/trainer.py` run a `Pruner` inside a trainer, and share the rule in
`best_model.py`. `loading.py` is `pk.load_state_dict`, and `onnx.py` is the command line's export.
"""
