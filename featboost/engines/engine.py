"""The interface of an inference engine, and the tolerance of each precision."""

from typing import Literal, Protocol

from featboost.config import Precision
from featboost.engines.graph import Graph
from featboost.errors import FeatboostError, Option
from featboost.images import Pixels
from featboost.store import Features, NetworkCard

type Device = Literal["auto", "cpu", "gpu"]

# Independent feature noise of 0.3% changed 2% of LightGBM's predictions on chest CT, so
# precision "auto" requires a far smaller error. An explicit precision only has to be plausible.
AUTO_PRECISION_TOLERANCE = 0.001
# f16 features within this error can be mixed with f32 ones. `make benchmark-gpu` compares their scores.
F16_TOLERANCE = 0.01
TOLERANCE: dict[Precision, float] = {"f32": 0.01, "f16": 0.1, "bf16": 0.2, "int8": 0.25}


class Engine(Protocol):
    """A network that is ready for inference. Calls are thread-safe and take any image count.

    Attributes
    ----------
    card : NetworkCard
        The network's metadata.
    graph : Graph or None
        The graph that runs, or None if the network runs in its own framework.
    device : str
        "cpu" or "gpu".
    threads : int
        The number of CPU threads for decoding and, on a CPU, for inference.
    batch_size : int
        The number of images per call that gives the best throughput.
    concurrency : int
        The number of simultaneous calls that gives the best throughput.
    """

    card: NetworkCard
    device: str
    threads: int
    batch_size: int
    concurrency: int

    @property
    def graph(self) -> Graph | None: ...

    @property
    def precision(self) -> Precision: ...

    def select_engine(self, image_count: int) -> Engine:
        """Return the fastest engine with the same features for a job of `image_count` images."""

    def allocate_pixels(self, image_count: int) -> Pixels:
        """Return an uninitialized input array in the memory that the engine reads fastest."""

    def __call__(self, pixels: Pixels) -> Features: ...


def check_tolerance(card: NetworkCard, precision: Precision, error: float) -> None:
    """Raise FeatboostError if the relative `error` on the probe images exceeds the tolerance."""
    if error <= TOLERANCE[precision]:
        return
    if precision == "f32":
        hint = f"Use another {Option('backbone')} or {Option('device')}."
    else:
        hint = f"Use {Option('precision', 'f32')}."
    raise FeatboostError(
        f"{card.backbone} in {precision} differs from its reference features by {error:.1%} "
        f"on a probe image. {hint}"
    )
