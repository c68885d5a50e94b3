"""An update neither mixes the features of two graphs, nor drops rows by accident."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import featboost
from featboost import FeatboostError, FeatureStore
from featboost.errors import BadImageError
from featboost.extraction import extractor
from featboost.images.synthetic import write_synthetic_slide


def update(source="tiles", **options):
    """Return the ExtractionResult of updating s.h5."""
    results = []
    featboost.extract(
        source, output="s.h5", no_grouping=True, on_extracted=results.append, **options
    )
    return results[0]


def add_image(directory):
    source = next(directory.rglob("*.jpg"))
    source.with_name("new.jpg").write_bytes(source.read_bytes() + b"new")


@pytest.mark.parametrize("change", ["quantization", "probe", "revision"])
def test_update_reextracts_features_of_another_graph(tiles, change):
    directory = shutil.copytree(tiles / "synthetic_solid", Path("tiles"))
    expected = update().store.features
    with h5py.File("s.h5", "r+") as file:
        file["features"][:] *= 1.02
        card = json.loads(file.attrs["extractor"])
        if change == "probe":
            card["network"]["probe"] = [1.02 * value for value in card["network"]["probe"]]
        elif change == "revision":
            card["network"]["revision"] = 99
        else:  # The cards are equal, so only a new row would mix the two graphs.
            add_image(directory)
        file.attrs["extractor"] = np.bytes_(json.dumps(card))
        del file.attrs["checksum"]
    result = update()
    assert result.embedded == len(result.store)
    assert "extracted again" in result.notes[-1]
    is_original = [not path.endswith("new.jpg") for path in result.store.paths]
    np.testing.assert_array_equal(result.store.features[is_original], expected)
    assert update().embedded == 0


@pytest.mark.parametrize("has_broken_links", [False, True])
def test_update_rejects_partly_mounted_directory(writable_tiles, has_broken_links):
    update()
    original_bytes = Path("s.h5").read_bytes()
    for file in list((writable_tiles / "synthetic_solid").iterdir()):
        file.unlink()
        if has_broken_links:
            file.symlink_to("/unmounted/share")
    with pytest.raises(FeatboostError, match=r"(?s)30 of its 90 rows.*`drop_missing=True`"):
        update(skip_bad=True)
    assert Path("s.h5").read_bytes() == original_bytes
    result = update(skip_bad=True, drop_missing=True)
    assert (len(result.store), result.dropped, result.embedded) == (60, 30, 0)


def test_update_accepts_moved_files_and_shortened_manifest(writable_tiles):
    update()
    (writable_tiles / "synthetic_solid").rename(writable_tiles / "renamed")
    assert update().embedded == 0
    paths = [str(path) for path in sorted(writable_tiles.rglob("*.jpg"))]
    for count in (90, 20):
        Path("m.csv").write_text("\n".join(["path", *paths[:count]]))
        assert len(update("m.csv").store) == count


def test_skip_bad_excludes_entire_slide_with_one_bad_tile(monkeypatch):
    Path("slides").mkdir()
    write_synthetic_slide("slides/a.tif", 1100, 1100)
    shutil.copy("slides/a.tif", "slides/b.tif")
    read_pixels = extractor.read_pixels

    def fail_on_one_tile(file, size, options, location):
        if file.endswith("b.tif") and list(location[:2]) == [512, 512]:
            raise BadImageError(f"{file} has a corrupt tile.")
        return read_pixels(file, size, options, location)

    monkeypatch.setattr("featboost.extraction.extractor.read_pixels", fail_on_one_tile)
    store = update("slides", skip_bad=True).store
    assert (set(store.paths), list(store.skipped)) == ({"a.tif"}, ["b.tif"])


def test_rerun_removes_temporary_files_of_its_own_store(tiles):
    stale_paths = [Path(".s.h5.0123abcd.partial"), Path("s.h5.parts/.s.h5.0123abcd.partial")]
    other_path = Path(".other.h5.0123abcd.partial")
    for path in (*stale_paths, other_path):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    update(tiles / "synthetic_solid")
    assert list(Path().rglob("*.partial")) == [other_path]


def test_warm_run_reads_store_once(tiles, monkeypatch):
    featboost.extract(tiles)
    opened_paths = []
    initialize = FeatureStore.__init__

    def record_open(self, path):
        opened_paths.append(Path(path).name)
        initialize(self, path)

    monkeypatch.setattr(FeatureStore, "__init__", record_open)
    featboost.run(tiles, head="linear", folds=2, no_pictures=True)
    assert opened_paths == ["tiles-proposed.h5"]
