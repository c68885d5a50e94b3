"""Gated attention (Ilse et al. 2018). It is trained with torch, and saved and applied as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from featboost.bags.aggregator import (
    Aggregator,
    FittedAggregator,
    TrainingFold,
    prepend_site_shift,
    shift_bags,
)
from featboost.bags.batch import Batch
from featboost.bags.reader import BagStatistics
from featboost.bags.segments import SHARPNESS
from featboost.bags.size_normalization import find_uninformative_cap
from featboost.bags.standardization import fit_standardization
from featboost.errors import import_extra
from featboost.execution import ExecutionContext
from featboost.store import Features

if TYPE_CHECKING:
    from torch import Tensor

_HIDDEN_UNITS = 128
_GATE_UNITS = 64
_BAGS_PER_STEP = 4
_LEARNING_RATE = 1e-3
_DROPOUT = 0.25
_MAX_EPOCHS = 100
_EARLY_STOPPING_EPOCHS = 20
_MAX_SCALING_INSTANCES = 20_000
# With fewer values per bag, a step is too short for threads to pay off.
_MIN_VALUES_FOR_THREADS = 250_000


@dataclass(frozen=True, eq=False)
class AttentionAggregator(Aggregator):
    """Four dense layers, each with its bias as the last row. `embed` also standardizes.

    `tile_centre` and `tile_gain` standardize the instances' scores for `score_instances`.
    """

    kind: ClassVar[str] = "attention"
    embed: Features
    gates: Features
    attend: Features
    classify: Features
    tile_centre: Features
    tile_gain: Features

    def transform(self, batch: Batch) -> Features:
        weights, scores = self.compute_attention(batch)
        return batch.segments.reduce(np.add, weights * scores)

    def score_instances(self, batch: Batch) -> Features:
        """Return each instance's term of its bag's scores, on an arcsinh scale."""
        weights, scores = self.compute_attention(batch)
        sizes = batch.segments.repeat_rows(batch.sizes[:, None].astype(np.float32))
        return np.arcsinh(weights * sizes * (scores - self.tile_centre) * self.tile_gain)

    def compute_attention(self, batch: Batch) -> tuple[Features, Features]:
        """Return each instance's attention weight and its scores."""
        hidden = np.maximum(_apply_dense(self.embed, batch.features), 0)
        values, gates = np.split(_apply_dense(self.gates, hidden), 2, axis=1)
        # The sigmoid is written with tanh, which cannot overflow.
        logits = _apply_dense(self.attend, np.tanh(values) * (1 + np.tanh(gates / 2)) / 2)
        _, weights = batch.segments.compute_soft_maxima(logits / SHARPNESS)
        return weights.astype(np.float32, copy=False), _apply_dense(self.classify, hidden)


def fit_attention_networks(
    statistics: BagStatistics, folds: Sequence[TrainingFold], seed: int, context: ExecutionContext
) -> list[FittedAggregator]:
    """Train one network per fold on the retained instances, then apply all in one pass."""
    networks = []
    for fold in folds:
        networks.append(_fit_network(statistics, fold, seed, context))
        context.progress("Training attention", len(networks), len(folds))
    features = statistics.apply_transforms([network.transform for network in networks], context)
    return list(map(FittedAggregator, networks, features, strict=True))


def _fit_network(
    statistics: BagStatistics, fold: TrainingFold, seed: int, context: ExecutionContext
) -> Aggregator:
    torch = import_extra("torch", "attention")
    use_gpu = context.use_gpu and torch.cuda.is_available()
    adjuster = fold.fit_site_adjuster(statistics, seed)
    batch = shift_bags(statistics.retained.subset(fold.bag_indices), adjuster)
    features = batch.features
    mean, scale = fit_standardization(features)
    features -= mean
    features *= scale
    bags = torch.from_numpy(features).to("cuda" if use_gpu else "cpu").split(batch.sizes.tolist())
    previous_thread_count = torch.get_num_threads()
    is_large = features.size > _MIN_VALUES_FOR_THREADS * len(bags)
    torch.set_num_threads(context.thread_count if is_large else 1)
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if use_gpu else []):
            torch.manual_seed(seed)
            embed, gates, attend, classify = _train_layers(bags, fold, seed)
    finally:
        torch.set_num_threads(previous_thread_count)
    embed[:-1] *= scale[:, None]
    embed[-1] -= mean @ embed[:-1]
    ones = np.ones(fold.response.shape[1], np.float32)
    network = AttentionAggregator(embed, gates, attend, classify, np.zeros_like(ones), ones)
    stride = len(features) // _MAX_SCALING_INSTANCES + 1
    sample = shift_bags(statistics.retained.subset(fold.bag_indices[::stride]), adjuster)
    _, scores = network.compute_attention(sample)
    network = replace(
        network, tile_centre=np.median(scores, axis=0), tile_gain=1 / (scores.std(axis=0) + 1e-6)
    )
    return prepend_site_shift(network, adjuster)


def _train_layers(bags: Sequence[Tensor], fold: TrainingFold, seed: int) -> list[Features]:
    """Return the layers of the epoch with the lowest loss on the first inner fold."""
    import torch
    from torch import nn

    device = bags[0].device
    response = fold.response
    embed = nn.Linear(bags[0].shape[1], _HIDDEN_UNITS)
    gates = nn.Linear(_HIDDEN_UNITS, 2 * _GATE_UNITS)
    attend = nn.Linear(_GATE_UNITS, 1)
    classify = nn.Linear(_HIDDEN_UNITS, response.shape[1])
    layers = [embed, gates, attend, classify]
    parameters = nn.ModuleList(layers).to(device).parameters()
    if fold.is_classification:
        # A standardized indicator is largest in the rarer class, so it is also the class weight.
        labels, label_weights = (response > 0).astype(response.dtype), np.abs(response)
    else:
        labels, label_weights = response, np.ones_like(response)
    label_weights *= fold.compute_site_weights()[:, None]
    y_true = torch.tensor(labels, dtype=torch.float32, device=device)
    weights = torch.tensor(label_weights, dtype=torch.float32, device=device)
    criterion = (nn.BCEWithLogitsLoss if fold.is_classification else nn.MSELoss)(reduction="none")

    # Sharp attention is a maximum, from which the network could learn the size of a bag.
    max_size = find_uninformative_cap(np.array([len(bag) for bag in bags]), response)

    def subsample_bag(bag: Tensor) -> Tensor:
        return bag if len(bag) <= max_size else bag[torch.randperm(len(bag))[:max_size]]

    def compute_loss(bag_indices: list[int], is_training: bool) -> Tensor:
        samples = [subsample_bag(bags[index]) for index in bag_indices]
        hidden = embed(torch.cat(samples)).relu()
        hidden = nn.functional.dropout(hidden, _DROPOUT, is_training)
        values, gate_logits = gates(hidden).chunk(2, dim=1)
        outputs = torch.cat([attend(values.tanh() * gate_logits.sigmoid()), classify(hidden)], 1)
        bag_outputs = outputs.split([len(sample) for sample in samples])
        scores = torch.stack([bag[:, 0].softmax(0) @ bag[:, 1:] for bag in bag_outputs])
        loss: Tensor = (weights[bag_indices] * criterion(scores, y_true[bag_indices])).mean()
        return loss

    validation_indices = fold.inner_folds[0]
    train_indices = np.delete(np.arange(len(bags)), validation_indices)
    step_count = -(-len(train_indices) // _BAGS_PER_STEP)
    random = np.random.RandomState(seed)
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)
    best_loss = np.inf
    best_epoch = 0
    best_layers: list[Features] = []
    for epoch in range(_MAX_EPOCHS):
        for step_indices in np.array_split(random.permutation(train_indices), step_count):
            optimizer.zero_grad()
            torch.autograd.backward(compute_loss(step_indices.tolist(), is_training=True))
            optimizer.step()
        with torch.no_grad():
            loss = compute_loss(validation_indices.tolist(), is_training=False).item()
            if loss < best_loss - 1e-3 or not best_layers:
                best_loss = loss
                best_epoch = epoch
                best_layers = [
                    torch.vstack([layer.weight.T, layer.bias]).cpu().numpy() for layer in layers
                ]
        if epoch - best_epoch >= _EARLY_STOPPING_EPOCHS:
            break
    return best_layers


def _apply_dense(layer: Features, values: Features) -> Features:
    return values @ layer[:-1] + layer[-1]
