"""Joining several graphs into one, whose features are theirs side by side."""

from collections.abc import Sequence

import numpy as np
import xxhash

from featboost.engines.graph import Graph, serialize_model
from featboost.engines.network import Network
from featboost.errors import FeatboostError
from featboost.store import NetworkCard


def concatenate_graphs(network: Network, graphs: Sequence[Graph]) -> Graph:
    """Return the graph of `network` from the `graphs` of its members. They share one decoded image."""
    import openvino
    from openvino import opset13 as ops

    cards = [graph.card for graph in graphs]
    size = cards[0].size
    if any(card.size != size for card in cards):
        sizes = ", ".join(f"{card.backbone} takes {card.size} px" for card in cards)
        raise FeatboostError(
            f"The members of {network.backbone.name} must have the same input size: {sizes}.\n"
            "Extract a store with each, and pass them all to `classify`."
        )
    pixels = ops.parameter([1, size, size, 3], openvino.Type.u8)
    outputs: list[openvino.Output] = []
    for model in [graph.load_model() for graph in graphs]:
        model.get_parameters()[0].output(0).replace(pixels.output(0))
        output = model.get_results()[0].input_value(0)
        # Heat maps look for the pooled statistics among the inputs of one final Concat.
        is_concatenation = output.get_node().get_type_name() == "Concat"
        outputs += output.get_node().input_values() if is_concatenation else [output]
    probes = np.hstack([graph.probes for graph in graphs])
    card = NetworkCard(
        named=network.backbone.name,
        revision=network.backbone.revision,
        weights=network.weights,
        weights_id=xxhash.xxh3_64_hexdigest("+".join(card.weights_id for card in cards).encode()),
        pooling=network.pooling,
        size=size,
        n_features=probes.shape[1],
        parameters=sum(card.parameters for card in cards),
        probe=tuple(probes[0].tolist()),
    )
    return Graph(card, probes, *serialize_model(openvino.Model([ops.concat(outputs, 1)], [pixels])))
