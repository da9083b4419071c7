"""A loss of one's own: spread the captions' directions over the sphere (Wang and Isola, 2020)."""

import torch
import torch.nn.functional as F


def uniformity(batch: dict[str, torch.Tensor], curvature: torch.Tensor | None, sharpness: float = 2.0) -> torch.Tensor:
    directions = F.normalize(batch["text"], dim=-1)  # (batch_size, d), from every process
    squared_distances = 2 - 2 * directions @ directions.T
    others = ~torch.eye(len(directions), dtype=torch.bool, device=directions.device)
    return (-sharpness * squared_distances[others]).exp().mean().log()
