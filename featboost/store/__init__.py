"""The HDF5 feature store."""

from featboost.store.card import ExtractorCard, Features, NetworkCard
from featboost.store.hdf5 import read_store_header, write_store
from featboost.store.reader import FeatureStore

__all__ = [
    "ExtractorCard",
    "FeatureStore",
    "Features",
    "NetworkCard",
    "read_store_header",
    "write_store",
]
