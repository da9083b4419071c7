"""The lift `hubness`, against Nearest Neighbor Normalization written out by hand."""

import json

import pytest
import torch
import torch.nn.functional as F
from folders import steps_taken
from PIL import Image
from test_export import run_code_in

import hyplib
from hyplib.data.readers import read_records
from hyplib.errors import HyplibError
from hyplib.geometry import pairwise_distance
from hyplib.models.hubs import Bank

GEOMETRIES = ["hyperbolic", "euclidean"]


def bias(points, own_bank, other_bank, neighbours=16, weight=0.75):
    def hubness(x):
        cosines = F.normalize(x) @ F.normalize(other_bank).T
        return cosines.sort(descending=True).values[:, :neighbours].mean(1)

    return weight * (hubness(points) - hubness(own_bank).quantile(0.05)).clamp_min(0)


@pytest.fixture
def train(backbone, scenes, tmp_path):
    def call(recipe="contrastive", **settings):
        settings = {"backbone": backbone, "steps": 0, "batch_size": 8, "device": "cpu"} | settings
        return hyplib.train(recipe, scenes / "train.jsonl", out=tmp_path / "run", **settings)

    return call


@pytest.fixture
def test_rows(scenes):
    records = read_records(scenes / "test.jsonl")
    return [record.image for record in records], [record.captions[0] for record in records]


@pytest.mark.parametrize(("curvature", "radii"), [(1.0, [1.2, 1.2]), (0.1, [2.0, 2.0]), (3.0, [0.9, 0.6])])
def test_a_hub_loses_as_much_by_its_radius_as_by_a_bias_on_its_cosine(curvature, radii):
    generator = torch.Generator().manual_seed(0)
    common = torch.randn(256, generator=generator)
    images, texts, candidates = (0.6 * common + torch.randn(200, 256, generator=generator) for _ in range(3))
    bank = Bank(images, texts, 16)
    bank.calibrate(0.75, torch.tensor(radii), torch.tensor(curvature))
    expected = bias(candidates, images, texts)
    query = torch.tensor([[radii[1], 0.0]])

    def distances(lengths, cosines):
        return pairwise_distance(query, lengths * torch.stack([cosines, (1 - cosines**2).sqrt()], 1), curvature)[0]

    moved = bank(radii[0] * F.normalize(candidates), "image").norm(dim=1, keepdim=True)
    cosines = bank.floor[0].expand(200)
    plain = distances(radii[0], cosines)
    assert expected.max() > 0.05
    assert distances(moved, cosines) - plain == pytest.approx(
        distances(radii[0], cosines - expected) - plain, rel=0.12, abs=1e-5
    )


def test_a_point_unlike_the_bank_does_not_move_inward():
    images, texts = torch.rand(2, 50, 8, generator=torch.Generator().manual_seed(0))
    bank = Bank(images, texts, 16)
    bank.calibrate(0.75, torch.ones(2), torch.tensor(1.0))
    assert torch.equal(bank(-images, "image"), -images)


def test_the_control_subtracts_the_bias_of_training_rows_alone(train, backbone, scenes, test_rows):
    pretrained = hyplib.load(backbone, "cpu")
    records = read_records(scenes / "train.jsonl")
    bank_images = pretrained.image_features([record.image for record in records])
    bank_texts = pretrained.text_features({text for r in records for text in (*r.captions, *r.long_captions)})
    images = pretrained.image_features(test_rows[0])
    texts = pretrained.text_features(test_rows[1])
    expected = F.normalize(images) @ F.normalize(texts).T
    expected -= bias(images, bank_images, bank_texts, 4, 0.5)[:, None] + bias(texts, bank_texts, bank_images, 4, 0.5)

    control = train(geometry="euclidean", hub_neighbours=4, hub_weight=0.5)
    scores = control.similarity(control.encode_image(test_rows[0]), control.encode_text(test_rows[1]))
    torch.testing.assert_close(scores, expected)
    torch.testing.assert_close(control.index_vectors(test_rows[0]) @ control.query_vectors(test_rows[1]).T, expected)


@pytest.mark.parametrize("dimension", [None, 8])
def test_the_bank_comes_from_the_trained_towers_and_does_not_change_training(train, scenes, dimension):
    settings = {"steps": 3, "towers": "both", "lr": 1e-2, "dimension": dimension}
    model = train("hyfl", bank_size=5, **settings)
    plain = train("hyfl", lift="lossless", **settings)
    assert plain.lift.bank is None and model.history["log"] == plain.history["log"]
    records = read_records(scenes / "train.jsonl")
    images = plain.encode_image([record.image for record in records])
    texts = plain.encode_text([record.long_captions[0] for record in records], "cut")
    for kept, embeddings in ((model.lift.bank.images, images), (model.lift.bank.texts, texts)):
        assert len(kept) == 5
        assert torch.cdist(kept, F.normalize(embeddings)).amin(1).max() < 2e-3


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("format", ["transformers", "open_clip"])
def test_exports_and_stored_vectors_carry_the_bank(train, tmp_path, test_rows, geometry, format):
    model = train(geometry=geometry)
    paths, texts = test_rows
    scores = model.similarity(model.encode_image(paths), model.encode_text(texts))
    level = model.similarity(model.encode_image(paths), model.encode_text(texts, hubness=False))
    assert (scores - level).abs().max() > 2e-3

    folder = tmp_path / "export"
    hyplib.export(model, folder, format)
    images = [Image.open(path).convert("RGB") for path in paths]
    card = run_code_in(folder / "README.md", folder=str(folder), texts=texts, images=images)
    torch.testing.assert_close(card["scores"].float(), scores, atol=1e-4, rtol=0)
    loaded = hyplib.load(folder, "cpu")
    torch.testing.assert_close(loaded.similarity(loaded.encode_image(paths), loaded.encode_text(texts)), scores)

    hyplib.embed(model, paths, tmp_path / "vectors")
    found = hyplib.find(model, tmp_path / "vectors", texts[0], top=len(paths))
    assert list(found.image) == [paths[i] for i in scores[:, 0].argsort(descending=True)]
    assert list(found.score) == pytest.approx(scores[:, 0].sort(descending=True).values.tolist(), abs=1e-4)


def test_a_text_in_windows_is_moved_by_the_hubness_of_the_whole(train, scenes):
    model = train(geometry="euclidean")
    texts = [" ".join(record.long_captions * 2) for record in read_records(scenes / "test.jsonl")]
    assert min(model.token_lengths(texts)) > model.context_length
    embeddings = model.encode_text(texts)
    bank = model.lift.bank
    torch.testing.assert_close(embeddings.norm(dim=1) - 1, bias(embeddings, bank.texts, bank.images))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_where_texts_compete_as_equals_the_scores_are_the_pretrained_models(train, backbone, scenes, geometry):
    model = train(geometry=geometry, hub_weight=2)
    records = read_records(scenes / "test.jsonl")
    labelled = [{"image": record.image, "label": record.objects[0]} for record in records]
    twice_captioned = [{"image": r.image, "caption": text} for r in records for text in (*r.captions, *r.objects)]
    for task, data in (("mcq", scenes / "mcq.csv"), ("classification", labelled), ("text-retrieval", twice_captioned)):
        expected = hyplib.evaluate(backbone, task, data, device="cpu").metrics
        assert hyplib.evaluate(model, task, data).metrics == expected


def test_an_untrained_model_is_not_scored_on_the_rows_of_its_bank(train, scenes):
    with pytest.raises(HyplibError, match="has trained on 16 of its 16"):
        hyplib.evaluate(train(), "retrieval", scenes / "train.jsonl")
    with pytest.raises(HyplibError, match="has trained on 16 of its 16"):
        train(validation=scenes / "train.jsonl")
    assert hyplib.evaluate(train(hub_weight=0), "retrieval", scenes / "train.jsonl").metrics


def test_validation_scores_the_model_with_its_bank_and_leaves_training_alone(train, scenes):
    trainer = {"validate_every": 1, "save_every": 1}
    model = train(steps=3, hub_weight=2, validation=scenes / "test.jsonl", trainer=trainer)
    final = hyplib.evaluate(model, "retrieval", scenes / "test.jsonl").metrics
    last_row = model.history["log"][-1]
    assert [last_row["validation_i2t_r1"], last_row["validation_t2i_r1"]] == [final["i2t_r1"], final["t2i_r1"]]
    assert last_row["loss"] == train(steps=3, lift="lossless").history["log"][-1]["loss"]


def test_a_continued_model_gets_a_new_bank(train, tmp_path):
    first = train(steps=1, lift="lossless")
    with steps_taken() as steps:
        second = train("hyfl", backbone=tmp_path / "run" / "contrastive", stretch=1)
    assert not steps and second.lift.kind == "hubness" and second.curvature == first.curvature
    third = train("hanclip", backbone=tmp_path / "run" / "hyfl", steps=2, bank_size=3)
    assert third.lift.kind == "hubness" and len(third.lift.bank.images) == 3


def test_an_unreadable_image_stays_out_of_the_bank_if_it_may_be_skipped(backbone, own_scenes, tmp_path):
    first = json.loads((own_scenes / "train.jsonl").read_text().splitlines()[0])
    (own_scenes / first["image"]).write_bytes(b"broken")
    settings = {"backbone": backbone, "steps": 0, "out": tmp_path / "run", "skip_unreadable": True}
    assert len(hyplib.train("contrastive", own_scenes / "train.jsonl", **settings).lift.bank.images) == 15


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_negated_query_is_corrected_as_its_plain_reading_is(train, geometry):
    model = train(geometry=geometry, hub_weight=2)
    texts = ["a dog without a cat", "a kite, but no tree or car", "an illustration of a guitar"]

    def corrections(scorer):
        return model.query_vectors(texts, scorer=scorer) - model.query_vectors(texts, scorer=scorer, hubness=False)

    assert corrections("plain").abs().max() > 1e-3
    torch.testing.assert_close(corrections("clauses"), corrections("plain"))


@pytest.mark.parametrize("others", [[], ["a cat without a hat"]])
def test_a_plain_query_passes_the_tower_once(train, monkeypatch, others):
    model, read = train(), []
    encode = model.encode_text
    monkeypatch.setattr(
        model, "encode_text", lambda texts, *rest, **named: read.extend(texts) or encode(texts, *rest, **named)
    )
    vectors = model.query_vectors(["a red bus", *others])
    assert model.lift.bank and read.count("a red bus") == 1
    torch.testing.assert_close(vectors[:1], model.query_vectors("a red bus", scorer="plain"))
