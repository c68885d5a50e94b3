from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from featboost.images.synthetic import ensure_synthetic_sample, write_synthetic
from featboost.samples import find_samples


def test_synthetic_sample_is_generated_once_by_concurrent_callers(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATBOOST_CACHE", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        (directory,) = set(pool.map(lambda _: ensure_synthetic_sample(), range(2)))
    samples = find_samples(directory)
    assert list(directory.parent.glob("*/")) == [directory] and "synthetic" in directory.name
    assert 270 < len(samples) < 330
    assert [label.split("_")[0] for label in set(samples.labels)] == ["synthetic"] * 3


def test_seed_determines_tiles(tmp_path):
    def read_contents(name, seed):
        directory = write_synthetic(tmp_path / name, 1, 1, seed)
        return [file.read_bytes() for file in sorted(directory.glob("*/*"))]

    assert read_contents("a", 1) == read_contents("b", 1) != read_contents("c", 2)


def test_copies_are_rotations_or_flips_of_one_tile(tmp_path, compute_pixel_error):
    files = sorted(write_synthetic(tmp_path, 1, 2).glob("*solid/*"))
    first, second = (np.asarray(Image.open(file)) for file in files)
    gaps = [
        compute_pixel_error(np.rot90(side, turn), second)
        for side in (first, first[::-1])
        for turn in range(4)
    ]
    assert min(gaps) < 4 and gaps[0] > 10
