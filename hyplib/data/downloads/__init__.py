"""Downloads of public data sets, and the subsets of them that the presets use."""
