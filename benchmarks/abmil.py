"""The baseline for bags: gated attention (Ilse et al. 2018) in plain torch, with one bag per step."""

import copy

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

VALIDATION_FRACTION = 0.15


class GatedAttention(nn.Module):
    def __init__(self, feature_count, hidden_size=128, gate_size=64):
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(feature_count, hidden_size), nn.ReLU(), nn.Dropout(0.25)
        )
        self.tanh = nn.Linear(hidden_size, gate_size)
        self.gate = nn.Linear(hidden_size, gate_size)
        self.attend = nn.Linear(gate_size, 1)
        self.classify = nn.Linear(hidden_size, 1)

    def forward(self, tiles):
        hidden = self.embed(tiles)
        weights = self.attend(self.tanh(hidden).tanh() * self.gate(hidden).sigmoid()).softmax(0)
        return self.classify((weights * hidden).sum(0))


def predict_held_out_scores(
    bags, labels, folds, learning_rate=5e-4, epochs=50, early_stopping_epochs=10, seed=0
):
    """Return each bag's out-of-fold logit.

    With `early_stopping_epochs` above 0, a validation set of the training bags selects the epoch.
    """
    torch.manual_seed(seed)
    random = np.random.RandomState(seed)
    scores = np.empty(len(bags))
    y_true = torch.tensor(labels, dtype=torch.float32)[:, None]
    for train, test in folds:
        tiles = np.concatenate([bags[row] for row in train])
        mean = tiles.mean(axis=0)
        std = tiles.std(axis=0) + 1e-6
        scaled_bags = [torch.from_numpy((bag - mean) / std) for bag in bags]
        if early_stopping_epochs:
            train, validation = train_test_split(
                train, test_size=VALIDATION_FRACTION, stratify=labels[train], random_state=seed
            )
        network = best_network = GatedAttention(len(mean))
        optimizer = torch.optim.Adam(
            network.parameters(), learning_rate, weight_decay=1e-4, fused=True
        )
        min_loss = np.inf
        best_epoch = 0
        for epoch in range(epochs):
            network.train()
            for row in random.permutation(train):
                optimizer.zero_grad()
                binary_cross_entropy_with_logits(network(scaled_bags[row]), y_true[row]).backward()
                optimizer.step()
            if not early_stopping_epochs:
                continue
            logits = _predict_scores(network, scaled_bags, validation)
            loss = binary_cross_entropy_with_logits(logits, y_true[validation]).item()
            if loss < min_loss - 1e-3:
                min_loss = loss
                best_epoch = epoch
                best_network = copy.deepcopy(network)
            elif epoch - best_epoch >= early_stopping_epochs:
                break
        scores[test] = _predict_scores(best_network, scaled_bags, test)[:, 0]
    return scores


def _predict_scores(network, bags, rows):
    network.eval()
    with torch.no_grad():
        return torch.stack([network(bags[row]) for row in rows])
