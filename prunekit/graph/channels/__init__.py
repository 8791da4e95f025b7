"""The last stage: follow channel labels through a trace, and gather the coupled ones into groups."""
