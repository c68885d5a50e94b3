"""A network as an OpenVINO graph: the format of the cache and of model files."""

import io
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np

from featboost.backbones import make_probe_images
from featboost.engines.frameworks import FrameworkModel
from featboost.engines.network import Network
from featboost.store import Features, NetworkCard

if TYPE_CHECKING:
    import openvino


@dataclass(frozen=True, eq=False)
class Graph:
    """A serialized OpenVINO model from one uint8 image to its features.

    Attributes
    ----------
    card : NetworkCard
        The network's metadata.
    probes : ndarray of shape (4, n_features)
        The f32 features that the network's own framework computed for the probe images.
    xml, weights : bytes
        The two files of OpenVINO's intermediate representation.
    training_hashes : tuple of str
        The content hashes of the images that featboost trained the weights on.
    """

    card: NetworkCard
    probes: Features
    xml: bytes
    weights: bytes
    training_hashes: tuple[str, ...] = ()

    @classmethod
    def export(cls, network: Network, framework_model: FrameworkModel) -> Self:
        """Convert `framework_model`, which was built from `network`."""
        size = framework_model.size
        probes = framework_model.make_forward("f32")(make_probe_images(size))
        card = network.build_card(size, framework_model.iter_weights(), probes)
        return cls(card, probes, *serialize_model(framework_model.to_openvino()))

    @classmethod
    def read(cls, archive: zipfile.ZipFile, directory: str) -> Self:
        """Read the graph in `directory` of `archive`."""
        return cls(
            msgspec.json.decode(archive.read(f"{directory}/network.json"), type=NetworkCard),
            np.load(io.BytesIO(archive.read(f"{directory}/probes.npy"))),
            archive.read(f"{directory}/graph.xml"),
            archive.read(f"{directory}/graph.bin"),
            tuple(archive.read(f"{directory}/seen.txt").decode().split()),
        )

    def write(self, archive: zipfile.ZipFile, directory: str) -> None:
        """Write the graph to `directory` of `archive`."""
        archive.writestr(f"{directory}/network.json", msgspec.json.encode(self.card))
        with archive.open(f"{directory}/probes.npy", "w") as file:
            np.save(file, self.probes)
        archive.writestr(f"{directory}/graph.xml", self.xml)
        archive.writestr(f"{directory}/graph.bin", self.weights)
        archive.writestr(f"{directory}/seen.txt", "\n".join(self.training_hashes))

    def load_model(self) -> openvino.Model:
        """Return a new model, which the caller can modify."""
        import openvino

        return openvino.Core().read_model(self.xml, self.weights)

    # These two search the XML, since importing OpenVINO is slow.
    @property
    def is_integer_network(self) -> bool:
        """Whether the network rounds its own activations, so that int8 is exact."""
        return b'type="Round"' in self.xml

    @property
    def is_quantized(self) -> bool:
        """Whether this is a lossy int8 copy of a floating-point network."""
        return b'type="FakeQuantize"' in self.xml


def serialize_model(model: openvino.Model) -> tuple[bytes, bytes]:
    """Return the XML and the uncompressed weights of `model`."""
    import openvino

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "graph.xml")
        openvino.save_model(model, path, compress_to_fp16=False)
        return path.read_bytes(), path.with_suffix(".bin").read_bytes()
