import pandas as pd
import pytest

import featboost


@pytest.mark.slow
@pytest.mark.usefixtures("skip_report")
def test_train_holds_out_site_and_adjusts_head(tiles):
    paths = sorted(tiles.glob("*/*"))
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table["site"] = [f"site {int(path.stem.split('-')[1]) % 3}" for path in paths]
    run = featboost.train(
        table,
        backbone="lite-v0",
        size=32,
        epochs=1,
        site_column="site",
        split="site",
        no_pictures=True,
    )
    assert list(run.metrics.sites) == run.predictions["site"].unique().tolist() == ["site 0"]
    assert run.metrics.is_site_adjusted and run.metrics.site_baseline.balanced_accuracy < 0.5
