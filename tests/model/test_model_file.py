import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from featboost import FeatboostError, load_model, make_head, register_head
from featboost.heads import heads, list_installed_heads
from featboost.model import save_model
from featboost.model.postprocessor import apply_temperature


@pytest.fixture
def fit_model_file(run_cross_validation):
    def fit(store, head, **options):
        save_model(run_cross_validation(store, head, folds=2, **options).model, "m.featboost")
        return Path("m.featboost")

    return fit


@pytest.fixture
def make_small_store(make_store, tmp_path):
    """Returns a store, its features, a second draw of such features, and the labels."""

    def make(class_count):
        random = np.random.RandomState(0)
        class_indices = np.sort(np.r_[np.arange(80) % class_count, [0] * 10])
        features = (random.normal(size=(2, 90, 12)) + class_indices[:, None] / 2).astype("f4")
        labels = [f"c{index}" for index in class_indices]
        return make_store(tmp_path / "s.h5", features[0], labels, np.arange(90)), *features, labels

    return make


def replace_member(path, member_name, content):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("changed.featboost", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, content if name == member_name else source.read(name))
    return "changed.featboost"


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("head", list_installed_heads())
def test_model_file_keeps_every_heads_probabilities(
    fit_model_file, make_small_store, head, class_count
):
    store, train_features, test_features, labels = make_small_store(class_count)
    model = load_model(fit_model_file(store, head))
    expected = make_head(head).fit(train_features, labels).predict_proba(test_features)
    expected = apply_temperature(expected, model.card.temperature)
    np.testing.assert_allclose(model.probabilities(test_features), expected, atol=2e-6)


def test_model_file_keeps_a_registered_head(fit_model_file, make_small_store, monkeypatch):
    from sklearn.naive_bayes import GaussianNB

    monkeypatch.setitem(heads, "bayes", None)  # So that it is removed afterwards.
    register_head("bayes")(lambda context: GaussianNB())
    store, *_, labels = make_small_store(2)
    predictions = load_model(fit_model_file(store, "bayes")).predict(store)
    assert (predictions.prediction == labels).mean() > 0.7


def test_load_model_rejects_untrusted_types(fit_model_file, make_small_store):
    import skops.io

    path = fit_model_file(make_small_store(2)[0], "svm")
    path = replace_member(path, "head.bin", skops.io.dumps([print, None, 1, False]))
    with pytest.raises(FeatboostError, match=r"may not hold these types: builtins\.print"):
        load_model(path)


def test_model_holds_its_network_without_the_stores_images(cli, writable_tiles, tiles):
    cli("extract", writable_tiles, "-o", "s.h5")
    shutil.rmtree(writable_tiles)
    cli("classify", "s.h5", "--head", "linear", "-o", "run")
    assert len(load_model("run/model.featboost").predict(tiles)) == 90


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(position=st.floats(0, 0.99999), is_truncated=st.booleans())
def test_corrupt_model_is_rejected_or_predicts_the_same(
    model, model_path, tiles_store, position, is_truncated
):
    data = bytearray(model_path.read_bytes())
    offset = int(position * len(data))
    if is_truncated:
        del data[offset:]
    else:
        data[offset] ^= 0x55
    Path("bad.featboost").write_bytes(data)
    try:
        actual = load_model("bad.featboost").predict(tiles_store)
    except FeatboostError as error:
        assert "bad.featboost" in str(error)
        assert "damaged" in str(error) or "corrupt" in str(error)
    else:
        np.testing.assert_array_equal(actual.outputs, model.predict(tiles_store).outputs)


def test_load_model_rejects_foreign_and_newer_files(cli, model_path, tiles_store, tiles):
    assert "not a featboost model" in cli("predict", tiles_store, tiles, fails=True)
    header = json.loads(zipfile.ZipFile(model_path).read("model.json")) | {"format_version": 99}
    path = replace_member(model_path, "model.json", json.dumps(header))
    assert "newer featboost" in cli("predict", path, tiles, fails=True)


def test_predict_rejects_a_network_that_computes_other_features(model_path, tiles):
    buffer = io.BytesIO()
    np.save(buffer, np.ones((4, 1216), np.float32))
    path = replace_member(model_path, "extractor0/probes.npy", buffer.getvalue())
    with pytest.raises(FeatboostError, match="reference features"):
        load_model(path).predict(tiles)


def test_load_model_rejects_a_decompression_bomb(model_path):
    path = shutil.copy(model_path, "big.featboost")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("extra.npy", bytes(100_000_000))
    with pytest.raises(FeatboostError, match=r"big\.featboost.* 10\d MB"):
        load_model(path)
