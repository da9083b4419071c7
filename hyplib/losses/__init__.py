"""Loss terms, as functions of embeddings. A `curvature` of None means the Euclidean control, scored by cosine."""
