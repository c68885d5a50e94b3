"""Distillation targets: principal components of the teacher's features."""

import numpy as np

from featboost.errors import FeatboostError, Option, format_list
from featboost.store import Features, FeatureStore
from featboost.training.data_split import TrainingSplit

_COMPONENT_COUNT = 256
_MAX_PCA_ROWS = 4096
_BLOCK_SIZE = 4096


def compute_teacher_targets(store: FeatureStore, data_split: TrainingSplit, seed: int) -> Features:
    """Return the leading principal components of the standardized features, one row per sample.

    They are fitted on training rows. Test rows stay 0, so that they cannot affect the student.
    """
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    samples = data_split.samples
    rows_by_hash = {content_hash: row for row, content_hash in enumerate(store.samples.hashes)}
    store_rows = np.array([rows_by_hash.get(content_hash, -1) for content_hash in samples.hashes])
    rows = data_split.development_rows
    if len(missing_rows := rows[store_rows[rows] < 0]):
        raise FeatboostError(
            f"The teacher store {store.path} lacks training images: "
            f"{format_list(samples.paths[missing_rows], 3)}.\n"
            f"Extract it from the same images, or set {Option('teacher')} to its backbone."
        )
    pca_rows = np.random.RandomState(seed).permutation(data_split.train_rows)[:_MAX_PCA_ROWS]
    pca_features = store.read(store_rows[pca_rows])
    pca = PCA(min(_COMPONENT_COUNT, *pca_features.shape), random_state=seed)
    projection = make_pipeline(StandardScaler(), pca).fit(pca_features)
    # Partial whitening: without any, stain and brightness dominate; with full whitening, noise does.
    variances = pca.explained_variance_
    stds = np.sqrt(np.maximum(variances, 1e-6 * variances[0] + 1e-12))
    scales = np.sqrt(stds * stds.mean())
    targets = np.zeros((len(samples), len(scales)), np.float32)
    for block in np.array_split(rows, len(rows) // _BLOCK_SIZE + 1):
        targets[block] = projection.transform(store.read(store_rows[block])) / scales
    return targets
