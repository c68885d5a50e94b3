"""Constant folding of an OpenVINO model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import openvino


def fold_constants(model: openvino.Model) -> None:
    """Replace each subgraph of `model` that does not depend on its input by a constant."""
    from openvino.passes import ConstantFolding, Manager

    passes = Manager()
    passes.register_pass(ConstantFolding())
    passes.run_passes(model)
