"""Win back what a cut lost: refitting and distillation."""
