import os

import numpy as np
import pytest

import featboost
from featboost import FeatboostError
from featboost.images.synthetic import write_synthetic


def test_fast_preset_is_the_default_backbone(tiles, tiles_store):
    store = featboost.extract(tiles, preset="fast", no_grouping=True)
    assert store.card == featboost.FeatureStore(tiles_store).card


def test_preset_is_validated(tiles, cli):
    with pytest.raises(FeatboostError, match="Did you mean 'accurate'"):
        featboost.extract(tiles, preset="acurate")
    output = cli("extract", tiles, "--preset", "accurate", "--backbone", "vgg16", fails=True)
    assert "--preset or --backbone, not both" in output
    assert "downloads timm/resnet50.a1_in1k" in output


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("FEATBOOST_TEST_HUB"), reason="set FEATBOOST_TEST_HUB to download"
)
def test_accurate_preset_goes_from_files_to_predictions(tmp_path):
    write_synthetic(tmp_path / "tiles", sources_per_class=5, copies=1, seed=2)
    run = featboost.run("tiles", preset="accurate", folds=2, no_pictures=True)
    model = featboost.load_model(run.folder)
    (card,) = model.card.extractors
    assert (card.precision, card.network.n_features) == ("int8", 2 * (256 + 512 + 1024) + 3456)
    path = min(tmp_path.glob("tiles/*/*.jpg"))
    assert model.predict(path).prediction[0] == path.parent.name
    assert np.ptp(model.explain(path).heat) > 0
