import csv
import json

import pytest


@pytest.fixture(scope="session")
def quick_flags():
    """Flags that train in seconds, and long enough to learn the synthetic classes."""
    return "--backbone", "lite-v0", "--size", 48, "--batch-size", 8, "--epochs", 12, "--no-pictures"


@pytest.fixture(scope="session")
def lite_run(cli, tiles, quick_flags, tmp_path_factory):
    """The run directory of lite-v0 trained on `tiles`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("lite")
    cli("train", tiles, *quick_flags, "-o", directory)
    return directory


@pytest.fixture(scope="session")
def read_output():
    """Return a JSON file's value, or a CSV file's rows."""

    def read_file(path):
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".json":
            return json.loads(text)
        return list(csv.DictReader(text.splitlines()))

    return read_file
