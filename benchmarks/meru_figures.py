"""MERU's two figures, for the model of meru.yaml: python benchmarks/meru_figures.py [SETTING=VALUE ...]

It draws the radii into figures/meru_radii.png, which needs Chrome or Chromium, and prints the first traversals.
"""

import sys
from pathlib import Path

from hyplib.evaluation.hierarchy import traversal
from hyplib.losses.cones import cone_penalty
from hyplib.parameters import load_config
from hyplib.plots.charts import histograms
from hyplib.plots.pages import figure_bytes
from hyplib.runs.work import Work

HERE = Path(__file__).parent
LEVELS = ("a group", "one object", "two objects", "the whole scene")

run = Work(load_config(HERE / "meru.yaml", sys.argv[1:]))
model, records = run.model("meru"), run.items("chains")
chains = [record.chains[0] for record in records]
images = model.encode_image([record.image for record in records])
levels = {name: model.encode_text([chain[i] for chain in chains]) for i, name in enumerate(LEVELS)}

radii = {name: points.norm(dim=1).cpu() for name, points in (levels | {"images": images}).items()}
figure = histograms(radii, "distance from the origin", "Radii of a small MERU, on its test scenes")
(HERE.parent / "figures/meru_radii.png").write_bytes(figure_bytes(figure, "png"))
for name, points in levels.items():
    holds = cone_penalty(points, images, model.curvature, run.config.meru.cone_constant) == 0
    print(f"{name}: mean radius {radii[name].mean():.2f}, and {holds.float().mean():.0%} of the cones hold their image")
print(f"images: mean radius {radii['images'].mean():.2f}, at curvature {model.curvature:.2f}")

texts = list(dict.fromkeys(text for chain in chains for text in chain))
embedded = model.encode_text(texts)
for chain, image in zip(chains[:3], images, strict=False):
    print(f"\n{chain[-1]}")
    for name, cone_constant in {"within cones": run.config.meru.cone_constant, "among all texts": None}.items():
        picks = traversal(image, embedded, model.curvature, cone_constant)
        print(f"  {name}: {' → '.join('[ROOT]' if pick is None else texts[pick] for pick in picks)}")
