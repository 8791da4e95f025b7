"""Wins back the accuracy that a cut costs, in three ways.

**Repair** (`refit.py`) is part of every prune. It predicts a layer's removed inputs from its kept ones, and folds that
into the layer's weights. It needs only the statistics that scoring gathered, and runs no forward pass.

**Reconstruction** makes the whole pruned model imitate the dense one on unlabelled samples. `prune_once` follows each
cut with it, and a training loop uses it when blocks are removed (`in_loop.py`).

Before the cut, `calibration.py` reads and scores the batches, `sensitivity.py` notes which errors the loss feels,
`head_rotation.py` puts each head's weakest directions last, and `ordering.py` ranks the units by what a refit leaves of
their loss. After the cut, `reconstruction.py` runs:
1. `layerwise_fit.py`: least squares for each layer in forward order. `streams.py` moves the samples through both
   models, `linear_ops.py` finds the layers, and `rows.py` adds their rows to the sums of `scoring/least_squares.py`.
   `dense_results.py` lets the fits for several sizes share one pass of the dense model.
2. `block_refinement.py`: a little training for each residual block, as soon as its layers are fitted.
3. `model_refinement.py`: a little training for the whole model, with more inputs from `augmentation.py`.
4. `batch_norms.py`: new running statistics, so that the result also holds in train mode.

**Distillation** adds a term to the user's own training loss. `distillation.py` has the public teacher and losses, and
`distiller.py` is what `distill=True` turns on.

Reconstruction and distillation compare two models by `distances.py`, at their outputs (`outputs.py`) and at inner
feature maps (`features.py`). Two rankings use the same measure: `ablation.py` for blocks, and `output_loss.py` for
`prune_once` without a loss. `stateless.py` protects a model's buffers from the many passes of `prune_once`.
`closeness.py` gives the figures that the user is told in the end.
"""
