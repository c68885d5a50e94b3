"""One interface to the frameworks that define networks: Keras, torch and OpenVINO."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from featboost.config import Precision
from featboost.engines.keras_model import KerasModel
from featboost.engines.network import Forward, Network
from featboost.engines.torch_model import TorchModel
from featboost.images import Pixels

if TYPE_CHECKING:
    import openvino


class FrameworkModel(Protocol):
    """A network in its own framework. `size` is the edge length of its input in pixels."""

    size: int

    def iter_weights(self) -> Iterator[NDArray[np.generic]]:
        """Yield the weight arrays in a fixed order."""

    def make_forward(self, precision: Precision) -> Forward:
        """Return a thread-safe function from pixels to features."""

    def to_openvino(self) -> openvino.Model:
        """Convert the network, with a batch size of 1."""


class GpuModel(FrameworkModel, Protocol):
    """A network in a framework that can run it on a GPU."""

    def estimate_batch_size(self) -> int:
        """Return the largest batch size that is expected to fit in the device's free memory."""

    def allocate_pixels(self, image_count: int) -> Pixels:
        """Return an uninitialized input array that transfers quickly to the device."""


class OpenVinoModel:
    """A network that its builder defines in OpenVINO, such as one from an ONNX file."""

    def __init__(self, model: openvino.Model) -> None:
        self.model = model
        self.size: int = model.input().shape[1]

    def iter_weights(self) -> Iterator[NDArray[np.generic]]:
        for node in self.model.get_ordered_ops():
            if node.get_type_name() == "Constant" and node.get_element_type().is_real():
                yield node.data

    def make_forward(self, precision: Precision) -> Forward:
        import openvino

        properties = {"INFERENCE_PRECISION_HINT": precision}
        compiled_model = openvino.Core().compile_model(self.model, "CPU", properties)
        return lambda pixels: np.concatenate([compiled_model(image[None])[0] for image in pixels])

    def to_openvino(self) -> openvino.Model:
        return self.model


def build_on_cpu(network: Network) -> FrameworkModel:
    """Build `network` in its own framework, on the CPU."""
    match network.backbone.framework:
        case "keras":
            return KerasModel.build(network, gpu=False)
        case "torch":
            return TorchModel(network.build())
        case "openvino":
            return OpenVinoModel(network.build())
