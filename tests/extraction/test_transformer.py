from pathlib import Path

import joblib
import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_checks

import featboost
from featboost import FeatboostError, FeatureExtractor, FeatureStore, make_head
from featboost.engines import OpenVinoEngine


@pytest.fixture
def files(tiles):
    return sorted(tiles.rglob("*.jpg"))


@pytest.fixture
def pipeline():
    return Pipeline([("features", FeatureExtractor("proposed")), ("head", make_head("linear"))])


# The other checks feed tables of numbers, which are not images.
@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_valid_tag_types",
        "check_mixin_order",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_overwrite_params",
        "check_estimators_fit_returns_self",
    ],
)
def test_extractor_passes_estimator_checks(check):
    getattr(estimator_checks, check)("FeatureExtractor", FeatureExtractor())


def test_extractor_matches_store_for_every_input_type(files, tiles_store):
    extractor, expected = FeatureExtractor().fit(), FeatureStore(tiles_store).features[:3]
    names, images = [str(file) for file in files[:3]], [Image.open(file) for file in files[:3]]
    for paths in (files[:3], np.array(names), np.array(names)[:, None]):
        np.testing.assert_array_equal(extractor.transform(paths), expected)
    for pixels in (images, np.stack(images), np.stack(images) / 255):
        error = np.linalg.norm(extractor.transform(pixels) - expected) / np.linalg.norm(expected)
        assert error < 0.01
    assert len(extractor.get_feature_names_out()) == 1216


def test_grid_search_embeds_each_image_once(pipeline, monkeypatch):
    batch_sizes, run = [], OpenVinoEngine.__call__
    monkeypatch.setattr(
        OpenVinoEngine,
        "__call__",
        lambda self, pixels: batch_sizes.append(len(pixels)) or run(self, pixels),
    )
    images = np.random.RandomState(5).randint(256, size=(12, 32, 32, 3), dtype=np.uint8)
    GridSearchCV(pipeline, {"head__C": [0.1, 1, 10]}, cv=3).fit(images, ["a", "b"] * 6)
    assert sum(batch_sizes) == 12


def test_extractor_embeds_changed_file_again(files, tmp_path):
    path, extractor = tmp_path / "one.jpg", FeatureExtractor()
    for source in (files[0], files[-1]):
        path.write_bytes(source.read_bytes())
        np.testing.assert_array_equal(extractor.transform([path]), extractor.transform([source]))


def test_pipeline_survives_pickling_and_worker_processes(pipeline, files):
    files = files[::3]
    labels = [file.parent.name for file in files]
    scores = [cross_val_score(clone(pipeline), files, labels, cv=2, n_jobs=jobs) for jobs in (1, 2)]
    np.testing.assert_array_equal(*scores)
    joblib.dump(pipeline.fit(files, labels), "pipeline.joblib")
    loaded = joblib.load("pipeline.joblib")
    np.testing.assert_array_equal(loaded.predict_proba(files), pipeline.predict_proba(files))


def test_eight_views_are_invariant_to_rotation_and_flip(files):
    image = np.asarray(Image.open(files[0]))
    variants = [image, np.rot90(image), image[::-1]]
    averaged, single = (FeatureExtractor(views=views).transform(variants) for views in (8, 1))
    np.testing.assert_allclose(averaged[1:], averaged[[0, 0]], rtol=1e-4, atol=1e-6)
    assert not np.allclose(single[1], single[0], rtol=1e-2)


def test_extractor_errors_name_invalid_input(files):
    with pytest.raises(FeatboostError, match=r"absent\.png"):
        FeatureExtractor().transform([files[0], "absent.png"])
    with pytest.raises(FeatboostError, match="list of images"):
        FeatureExtractor().transform(str(files[0]))
    with pytest.raises(FeatboostError, match="Did you mean 'multiscale'"):
        FeatureExtractor(pooling="multi").fit()
    with pytest.raises(FeatboostError, match="Fit it again"):
        FeatureExtractor().fit().set_params(views=2).transform(files[:1])


def test_extractor_reuses_bit_depth_of_study():
    values = np.random.RandomState(0).randint(0, 1000, (32, 32)).astype(np.uint16)
    Path("study").mkdir()
    paths = ["study/bright.png", "study/dark.png"]
    for path, gain in zip(paths, (4, 1), strict=True):
        Image.fromarray(values * gain).save(path)
    store = featboost.extract("study", no_grouping=True)
    for extractor in (
        FeatureExtractor().fit(paths),
        FeatureExtractor().fit(store),
        FeatureExtractor(bit_depth=12),
    ):
        np.testing.assert_array_equal(extractor.transform([paths[1]]), store.features[1:])
        np.testing.assert_array_equal(extractor.transform([values]), store.features[1:])
    assert not np.allclose(FeatureExtractor(bit_depth=10).transform([values]), store.features[1:])
