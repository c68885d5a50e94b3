import hashlib

import cv2
import numpy as np
import pytest

from featboost.duplicates import find_duplicates


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATBOOST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def find():
    """Group arrays, which stand in for files. `find.loaded` lists the images that were loaded."""

    def find(images, threads=1, **options):
        def load(i, side):
            find.loaded.append(i)
            image = np.ascontiguousarray(images[i])
            image = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
            return image if image.ndim == 3 else np.dstack([image] * 3)

        find.loaded = []
        hashes = [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
        return find_duplicates(hashes, load, threads=threads, **options)

    return find
