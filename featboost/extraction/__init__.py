"""Embed images into a store. `transformer` is not exported, because it imports scikit-learn."""

from featboost.extraction.extractor import Extractor
from featboost.extraction.merge import merge_stores
from featboost.extraction.update import ExtractionResult, update_store

__all__ = ["ExtractionResult", "Extractor", "merge_stores", "update_store"]
