"""Features in, named loss terms out. A `curvature` of None means the Euclidean control, which scores by cosine."""
