def short(batch, curvature):
    return batch["caption"][:, 0].square().mean()
