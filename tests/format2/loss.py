def first_column(batch, curvature):
    return batch["text"][:, 0].mean()
