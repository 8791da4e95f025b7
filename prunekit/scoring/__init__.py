"""Scores each unit, from the weights or from the user's own backward passes. `planning` then chooses by those scores.

Scoring runs no pass of its own, and waits for the device only when the scores are read. The default score is the mean
square of input x gradient at a unit's consumers, which are the layers that read it. Follow it in this order:

1. `calibrator` puts the hooks on for a window of steps, through `attachment`, and owns all that they gather.
2. `hooks` wraps each consumer's input in an identity function, whose backward computes input x gradient. `traceable`
   is the same for compiled models, and `expert_hooks` scores whole experts.
3. `collector` batches those products, and `gradients` sums them up for each unit.
4. `criteria` turns the means into scores. To add a criterion, start at `criteria/criterion.py`.

The same hooks feed repair, which refits a consumer once it has lost inputs. `input_layout` says which layers can be
refitted, and `input_statistics` sums the covariances of their inputs. From those, `residual` and `discount` work out
how much of each score repair will restore. Their linear algebra is in `least_squares` and `elimination`, which
reconstruction uses too. `samples` and `recent_inputs` keep whole batches for `recovery`, and `head_scores` scores the
directions of attention heads for `prune_once`.
"""
