"""The definition of a backbone, and the registry of backbones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from featboost.config import Pooling
from featboost.registry import Registry

if TYPE_CHECKING:
    import keras
    import openvino
    import torch

type NativeModel = keras.Model | torch.nn.Module | openvino.Model
type Framework = Literal["keras", "torch", "openvino"]

BUILT_IN = "built-in"
HUB = "hub"


@dataclass(frozen=True)
class Backbone:
    """How to build a network from N × size × size × 3 uint8 RGB to N × D features.

    Attributes
    ----------
    name, summary : str
        What `featboost list` shows.
    build : callable
        `build(weights, pooling)` returns a keras.Model, a torch module with a `size` attribute, or
        an openvino.Model.
    framework : {"keras", "torch", "openvino"}
        Which of those it returns.
    weights, pooling : str
        The defaults of those options.
    revision : int
        Increases whenever the features change, so that they are never mixed with stored ones.
    graph : Path or None
        A graph that the package includes, for the default weights and pooling.
    quantise : bool
        Whether precision "auto" runs a quantized copy on a CPU.
    members : tuple of Backbone
        For a backbone named A+B, those whose features it concatenates.
    """

    name: str
    summary: str
    build: Callable[[str, Pooling], NativeModel]
    framework: Framework = "keras"
    weights: str = BUILT_IN
    pooling: Pooling = "multiscale"
    revision: int = 1
    graph: Path | None = None
    quantise: bool = False
    members: tuple[Backbone, ...] = ()

    @property
    def is_built_in(self) -> bool:
        """Whether featboost defines the builder, rather than a user."""
        builder = getattr(self.build, "func", self.build)
        return str(builder.__module__).startswith("featboost.")


class BackboneDetails(TypedDict, total=False):
    """The optional fields of `Backbone`."""

    summary: str
    framework: Framework
    weights: str
    pooling: Pooling
    revision: int
    graph: Path | None
    quantise: bool


backbones: Registry[Backbone] = Registry("backbone")


def select_stages[Stage](stages: Sequence[Stage], pooling: Pooling) -> Sequence[Stage]:
    """Return the stages that are pooled. Pooling "cut" omits the last, and so ends at stride 16."""
    return stages[:-1] if pooling == "cut" and len(stages) > 1 else stages


def register_backbone[Builder: Callable[[str, Pooling], object]](
    name: str, **details: Unpack[BackboneDetails]
) -> Callable[[Builder], Builder]:
    """Register `build(weights, pooling)` as a backbone.

    The builder returns a network from N × size × size × 3 uint8 RGB to N × D features.

    Parameters
    ----------
    name : str
        The value of the `backbone` option that selects it.
    **details
        `framework` is "keras" (the default), "torch" for a module with a `size` attribute, or
        "openvino". `weights` and `pooling` are the defaults of those options. Increase `revision`
        when the features change. `quantise=True` makes int8 the default on a CPU. `summary`
        defaults to the first line of the builder's docstring.

    Returns
    -------
    callable
        A decorator that registers the builder, and returns it unchanged.

    Examples
    --------
    >>> @featboost.register_backbone("mean-colour")
    ... def build_mean_colour(weights, pooling):
    ...     import keras
    ...
    ...     pixels = keras.Input((64, 64, 3), dtype="uint8")
    ...     return keras.Model(pixels, keras.ops.mean(keras.ops.cast(pixels, "float32"), (1, 2)))
    >>> featboost.FeatureExtractor("mean-colour").fit().card_.network.n_features
    3
    """
    return backbones.make_decorator(Backbone, name, dict(details))
