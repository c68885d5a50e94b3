import pytest

from featboost.backbones import backbones
from featboost.heads import heads


@pytest.fixture
def restored_registries():
    before = [(registry, dict(registry)) for registry in (backbones, heads)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)
