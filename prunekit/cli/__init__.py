"""The command line and what it needs: data sets, models and the training run."""
