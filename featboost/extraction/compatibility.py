"""Decide which stored features can be combined with those that the current extractor computes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import structs

from featboost.backbones import backbones
from featboost.config import Precision
from featboost.errors import FeatboostError
from featboost.extraction.data_loss import NEW_OUTPUT_HINT
from featboost.extraction.extractor import Extractor
from featboost.samples import Samples
from featboost.store import ExtractorCard, FeatureStore
from featboost.store.card import compute_relative_error

_VERIFIED_ROW_COUNT = 3
# Half-precision kernels round differently on different hardware.
_MAX_RELATIVE_ERROR: dict[Precision, float] = {"f32": 1e-3, "int8": 1e-3, "f16": 0.01, "bf16": 0.03}


def check_same_settings(stored: ExtractorCard, current: ExtractorCard, path: Path) -> None:
    """Raise FeatboostError if `path` was extracted with other options or weights.

    A new revision or conversion of the same network is not an error: see `select_reusable_stores`.
    A change to a backbone that a user registered is one, because it may be another network.
    """
    network = current.network
    is_user_defined = network.backbone in backbones and not backbones[network.backbone].is_built_in
    if network.backbone == stored.network.backbone and not is_user_defined:
        network = structs.replace(
            network,
            named=stored.network.named,
            revision=stored.network.revision,
            n_features=stored.network.n_features,
            probe=stored.network.probe,
        )
    if differences := stored.describe_differences(structs.replace(current, network=network)):
        raise FeatboostError(
            f"{path} holds features from another extractor: {'; '.join(differences)}.\n"
            f"{NEW_OUTPUT_HINT}"
        )


def select_reusable_stores(
    stores: Sequence[FeatureStore], samples: Samples, extractor: Extractor
) -> list[FeatureStore]:
    """Return the `stores` whose features `extractor` reproduces.

    `samples.hashes` is empty for the rows that no store holds. Two quantizations of one network
    have equal cards but different features, so a few stored rows are embedded again whenever
    features of different runs are about to be combined.
    """
    reusable = [store for store in stores if not store.card.describe_differences(extractor.card)]
    if len(stores) == 1 and samples.hashes.all():
        return reusable
    row_by_hash = {content_hash: row for row, content_hash in enumerate(samples.hashes.tolist())}
    return [store for store in reusable if _is_reproducible(store, samples, row_by_hash, extractor)]


def _is_reproducible(
    store: FeatureStore, samples: Samples, row_by_hash: dict[str, int], extractor: Extractor
) -> bool:
    hashes = store.samples.hashes
    stored_rows = np.flatnonzero([content_hash in row_by_hash for content_hash in hashes])
    stored_rows = stored_rows[:: len(stored_rows) // _VERIFIED_ROW_COUNT + 1]
    if not len(stored_rows):
        return True
    subset = samples.subset([row_by_hash[content_hash] for content_hash in hashes[stored_rows]])
    batch = extractor.embed_all(len(subset), extractor.make_loader(subset))
    if not batch.indices:
        return False
    error = compute_relative_error(batch.features, store.read(stored_rows[batch.indices]))
    return error <= _MAX_RELATIVE_ERROR[extractor.card.precision]
