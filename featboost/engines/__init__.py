"""Inference engines: OpenVINO on a CPU, and torch or Keras on a GPU."""

from featboost.engines.cpu import OpenVinoEngine
from featboost.engines.engine import Engine
from featboost.engines.factory import (
    compute_source_key,
    find_graph,
    open_engine,
    open_model_engine,
)
from featboost.engines.graph import Graph
from featboost.engines.network import Network
from featboost.images import Pixels

__all__ = [
    "Engine",
    "Graph",
    "Network",
    "OpenVinoEngine",
    "Pixels",
    "compute_source_key",
    "find_graph",
    "open_engine",
    "open_model_engine",
]
