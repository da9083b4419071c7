"""HoroPCA (Chami et al., 2021): principal components that are ideal points, with projection along horospheres.

K ideal points span a flat of dimension K - 1, the spine. Rotation about the spine keeps a point's Busemann
coordinates, so the projection rotates each point into the half-space that the spine bounds and the origin lies in.
Only the spine matters, so we fit it, not the ideal points, which often draw too close together to work with.
The helpers take float64 tangent vectors at curvature 1.
"""

import torch
from torch import Tensor

from hyplib.errors import HyplibError
from hyplib.geometry.coordinates import _rescale
from hyplib.geometry.kernels import _polar, _root, einstein_midpoint, pairwise_distance

FIT_POINTS = 500  # the fit uses a sample of this size, since a step's cost is quadratic in it
MAX_DEPTH = 40.0  # a spine this far away is a single ideal point, to float64 precision


def translate(u: Tensor, point: Tensor) -> Tensor:
    """The isometry that slides `point` to the origin: (n, d), (d,) -> (n, d)."""
    r, a = _polar(u, 1.0)
    shift, axis = _polar(point, 1.0)
    one_minus_cos = (a - axis).square().sum(-1) / 2
    along = (r - shift).sinh() - shift.cosh() * r.sinh() * one_minus_cos
    across = r.sinh()[:, None] * (a - torch.outer(a @ axis, axis))
    return _rescale(across + torch.outer(along, axis), torch.asinh, 1.0)


def centre(u: Tensor) -> Tensor:
    """Move the Frechet mean to the origin, where the tangent vectors then average to zero."""
    u = translate(u, einstein_midpoint(u))
    for _ in range(200):
        r, _ = _polar(u, 1.0)
        mean = u.mean(0)
        if mean.norm() < 1e-10:
            break
        u = translate(u, mean / (r / r.tanh()).mean())  # r coth(r) bounds the Hessian, so no step overshoots
    return u


def project(u: Tensor, frame: Tensor, depth: Tensor) -> Tensor:
    """Horospherical projection, in the coordinates of the orthonormal `frame`: (n, d), (d, K), () -> (n, K).

    The spine crosses the frame's first axis at right angles, `depth` from the origin. For K = 2 its ideal points
    are (tanh(depth), +-1 / cosh(depth)).
    """
    r, a = _polar(u, 1.0)
    space = r.sinh()[:, None] * (a @ frame)
    outside = (r.sinh().square() - space.square().sum(-1)).clamp_min(0)
    # sinh of the distance to the spine: signed and within the frame, then in the whole space.
    within = depth.sinh() * r.cosh() - depth.cosh() * space[:, 0]
    whole = (within.square() + outside).clamp_min(1e-300).sqrt()
    gain = outside / (whole + within.abs()) + 2 * (-within).relu()  # whole - within, without cancellation
    first = space[:, :1] - depth.cosh() * gain[:, None]
    return _rescale(torch.cat([first, space[:, 1:]], dim=-1), torch.asinh, 1.0)


def _fit(u: Tensor, start: Tensor, start_depth: float) -> tuple[float, Tensor, Tensor]:
    """Optimise the spine from one start. Returns the fraction of mean squared distance kept, the frame and depth."""
    axes = start.contiguous().clone().requires_grad_()
    free_depth = u.new_tensor(start_depth).requires_grad_()
    total = pairwise_distance(u, u).square().mean().clamp_min(1e-30)
    optimiser = torch.optim.LBFGS([axes, free_depth], max_iter=60, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def evaluate() -> tuple[Tensor, Tensor, Tensor]:
        q, triangle = torch.linalg.qr(axes)
        frame = q * triangle.diagonal().sign()  # QR may flip an axis, and the spine with it
        depth = free_depth.clamp(0, MAX_DEPTH) if start.shape[1] > 1 else u.new_tensor(MAX_DEPTH)
        projected = project(u, frame, depth)
        return pairwise_distance(projected, projected).square().mean() / total, frame, depth

    def loss() -> Tensor:
        optimiser.zero_grad()
        lost = 1 - evaluate()[0]
        lost.backward()
        return lost.detach()

    optimiser.step(loss)
    kept, frame, depth = (x.detach() for x in evaluate())
    return kept.item(), frame, depth


@torch.inference_mode(False)
def horopca(u: Tensor, components: int = 2, curvature: float = 1.0, seed: int = 0) -> Tensor:
    """Tangent vectors (n, d) -> float64 points (n, components) of the unit Poincare ball, on the CPU.

    The projection is the best of three starts at keeping the mean squared distance. The Frechet mean is moved to the
    origin before it and again after it, so a radius here is not the model's. Distances are at curvature 1.
    """
    u = torch.as_tensor(u).detach().cpu().double() * _root(curvature)
    if u.ndim != 2 or len(u) == 0 or not 1 <= components <= u.shape[1]:
        raise HyplibError(f"HoroPCA needs (n, d) points and 1 to d components, not {tuple(u.shape)} and {components}.")
    if not u.isfinite().all():
        raise HyplibError("HoroPCA was given NaN or infinite values. Check the model that made these embeddings.")
    generator = torch.Generator().manual_seed(seed)
    u = centre(u)
    sample = u[torch.randperm(len(u), generator=generator)[:FIT_POINTS]]
    principal = torch.linalg.eigh(sample.T @ sample).eigenvectors.flip(-1)[:, :components]
    random = torch.randn(principal.shape, generator=generator, dtype=u.dtype) / u.shape[1] ** 0.5
    far_depth = u.norm(dim=-1).max().item() + 1  # a spine past every point folds none of them over
    starts = [(principal, far_depth), (-principal.flip(-1), far_depth), (random, 1.0)]
    fits = [_fit(sample, *start) for start in starts]
    _, frame, depth = max(fits, key=lambda fit: fit[0])
    return _rescale(centre(project(u, frame, depth)) / 2, torch.tanh, 1.0)
