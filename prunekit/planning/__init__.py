"""From settings and scores to a plan. Nothing here changes the model."""
