import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from featboost.api.options import build_recipe
from featboost.cli import main
from featboost.evaluation.dataset import load_dataset
from featboost.evaluation.experiment import run_experiment
from featboost.execution import ExecutionContext
from featboost.images.synthetic import generate_synthetic_tile, write_synthetic
from featboost.keywords import ClassifyKeywords
from featboost.samples import Samples, make_string_array
from featboost.samples.table import GroupIdSource
from featboost.store import ExtractorCard, FeatureStore, write_store

# TensorFlow picks its kernels as it loads, which here can be before any training asks for oneDNN.
# A training in this process and one in a child must round alike.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """One cache for the whole run, shared by its parallel workers, away from the user's."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["FEATBOOST_CACHE"] = str(shared / "cache")
    os.environ["FEATBOOST_HOME"] = str(shared / "home")
    os.environ.pop("FEATBOOST_KEY", None)


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("FEATBOOST_TEST_DATA")
    if not directory:
        pytest.skip("set FEATBOOST_TEST_DATA to the folder of real images")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def cli():
    """Runs the command line in this process, and returns what it printed.

    With `fails=True` it must end in a clear error; a traceback fails the test either way.
    """

    def run(*args, fails=False):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return run


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """Synthetic tiles in three class folders, most with turned copies. Do not change them."""
    directory = tmp_path_factory.mktemp("data") / "tiles"
    write_synthetic(directory, sources_per_class=10, copies=3, seed=1)
    return directory


@pytest.fixture
def writable_tiles(tiles, tmp_path):
    """A copy of `tiles` that a test may change."""
    return Path(shutil.copytree(tiles, tmp_path / "tiles"))


@pytest.fixture(scope="session")
def tiles_store(cli, tiles, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "tiles.h5"
    cli("extract", tiles, "-o", path)
    return path


@pytest.fixture(scope="session")
def trained_run(cli, tiles_store, tmp_path_factory):
    """The run folder of a default `classify` of `tiles`."""
    directory = tmp_path_factory.mktemp("run")
    cli("classify", tiles_store, "-o", directory)
    return directory


@pytest.fixture(scope="session")
def make_store():
    """Writes a store of given features and columns, with no images behind it."""

    def make(path, features, labels, duplicate_groups=None, groups=(), columns=None, **known):
        paths = [f"{label}/{row:05}.png" for row, label in enumerate(labels)]
        known.setdefault("hashes", [f"{row:032x}" for row in range(len(paths))])
        samples = Samples.from_paths(str(path.parent), paths, labels=labels, **known)
        samples = samples.assign_ids(GroupIdSource.MANIFEST, groups)
        samples = replace(
            samples, columns={k: make_string_array(v) for k, v in (columns or {}).items()}
        )
        if duplicate_groups is not None:
            samples.duplicate_groups[:] = duplicate_groups
        write_store(
            path, samples, ExtractorCard.from_imported_features(features.shape[1]), [features]
        )
        return path

    return make


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    """Default outputs go to the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_report(monkeypatch):
    """Write an empty report.html. Its figures take most of a small run's time."""
    monkeypatch.setattr(
        "featboost.api.run_writer.write_report",
        lambda result, gallery, recipe, directory, bags: (directory / "report.html").touch(),
    )


@pytest.fixture(scope="session")
def sample_image():
    """A 96 px RGB tile that no turn or flip leaves the same."""
    tile = generate_synthetic_tile(np.random.RandomState(0), 1, 96)
    tile.flags.writeable = False
    return tile


@pytest.fixture(scope="session")
def touch_files():
    """Make empty files: finding samples does not look inside those named as rasters."""

    def make(root, *paths):
        for path in paths:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).touch()
        return root

    return make


@pytest.fixture(scope="session")
def run_cross_validation():
    """What `classify` works out from a store, without the time that its report takes."""

    def score(store, head="linear", **options):
        recipe = build_recipe({"head": head, **options}, ClassifyKeywords)
        return run_experiment(
            load_dataset([FeatureStore(store)], recipe), recipe, ExecutionContext()
        )

    return score


@pytest.fixture(scope="session")
def generate_patients():
    """Features that identify the patient, and the class only as far as `signal` says."""

    def draw(count=60, images=5, signal=0.0, seed=0):
        random = np.random.RandomState(seed)
        patient_ids = np.repeat(np.arange(count), images)
        features = random.normal(size=(count, 40))[patient_ids] + 0.05 * random.normal(
            size=(len(patient_ids), 40)
        )
        features[:, :4] += signal * (patient_ids % 2)[:, None]
        return (
            features.astype(np.float32),
            np.array(["normal", "tumour"])[patient_ids % 2],
            patient_ids,
        )

    return draw


@pytest.fixture(scope="session")
def write_slide_files():
    """Writes STAMP's feature files of generated slides. Returns which tiles of each are telling.

    Tiles are of ten tissues, in shares and with a shift that vary by slide. `shares` of each slide's
    are of an eleventh.
    """
    import h5py

    def write(directory, positive_fractions, seed=0, width=32, tiles=100):
        centres, random = (
            np.random.RandomState(0).normal(size=(11, width)),
            np.random.RandomState(seed),
        )
        Path(directory).mkdir()
        positive_masks = {}
        for number, positive_fraction in enumerate(positive_fractions):
            tissues = random.choice(10, tiles, p=random.dirichlet(np.ones(10)))
            tissues[random.choice(tiles, round(positive_fraction * tiles), replace=False)] = 10
            features = 1.5 * centres[tissues] + random.normal(size=(tiles, width))
            name = f"s{seed}x{number:03}"
            with h5py.File(Path(directory, f"{name}.h5"), "w") as file:
                file["feats"] = (features + 0.5 * random.normal(size=width)).astype("f4")
                file["coords"] = 128.0 * np.column_stack(np.divmod(np.arange(tiles), 10))
                file.attrs.update(unit="um", tile_size_um=128.0, tile_size_px=256, mpp=0.5)
            positive_masks[name] = tissues == 10
        return positive_masks

    return write


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        # Chromium's sandbox cannot start as root.
        yield driver.chromium.launch(executable_path=path, chromium_sandbox=os.geteuid() != 0)
