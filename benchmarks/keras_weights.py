"""Write timm's ImageNet weights as the Keras files that `featboost train --weights` takes.

    python benchmarks/keras_weights.py DIRECTORY [NAME ...]

For machines that reach the Hugging Face hub but not Keras's own downloads. Each file is checked
against the timm network that it came from, and one that exists is kept.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np
import timm
import torch

from featboost.backbones import make_probe_images
from featboost.backbones.applications import APPLICATIONS
from featboost.store.card import compute_relative_error

SIZE = 96  # No weight's shape depends on it.
# Keras's input to the first convolution is RGB pixels × scale + shift; Caffe's reverses the colours.
UNIT, CAFFE = (1 / 127.5, -1.0), (1.0, -np.array([123.68, 116.779, 103.939]))


@dataclass(frozen=True)
class Port:
    """`input_scaling` is None if Keras scales pixels as timm does.

    At stride 2, Keras pads the bottom and right edges, and torch the top and left. With
    `is_rotated`, kernels are rotated by 180°, so the network equals timm's on the rotated image.
    """

    input_scaling: tuple | None = None
    is_rotated: bool = False
    timm_name: str | None = None


PORTS = {
    "mobilenet-v3-small": Port(UNIT, is_rotated=True),
    "mobilenet-v3-large": Port(UNIT, is_rotated=True),
    "vgg16": Port(CAFFE),
    "vgg19": Port(CAFFE, timm_name="vgg16.tv_in1k"),
    "resnet50": Port(CAFFE),
    "efficientnet-v2-b0": Port(),
    "convnext-tiny": Port(),
    "inception-v3": Port(timm_name="inception_v3.tv_in1k"),
}


def load_timm_model(name):
    timm_model = timm.create_model(
        PORTS[name].timm_name or APPLICATIONS[name].timm_equivalent, pretrained=True
    ).eval()
    if name == "resnet50":
        # Keras's blocks take their stride in the first convolution, and timm's in the second.
        for block in (timm_model.layer2[0], timm_model.layer3[0], timm_model.layer4[0]):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    if name == "inception-v3":
        timm_model.AuxLogits = None
    return timm_model


def iter_weighted_modules(module):
    """Yield the modules that hold weights, in execution order."""
    for child in module.children():
        yield from iter_weighted_modules(child)
    if list(module.parameters(recurse=False)):
        yield module


def list_weighted_layers(body):
    """Return the Keras layers that receive weights, in timm's order."""
    layers = []
    for layer in body.layers:
        if isinstance(layer, keras.Model):
            layers += list_weighted_layers(layer)
        elif layer.trainable_weights:
            layers.append(layer)
    if body.name == "resnet50":  # A block's shortcut is layer 0 in Keras, and last in timm.
        layers.sort(key=lambda layer: layer.name.replace("_0_", "_4_").replace("_bn", "_norm"))
    if body.name == "inception_v3":  # Layers are numbered in the order of their creation.
        layers.sort(key=lambda layer: (get_layer_number(layer), "batch_norm" in layer.name))
    return layers


def get_layer_number(layer):
    suffix = layer.name.rpartition("_")[2]
    return int(suffix) if suffix.isdecimal() else 0


def set_identity_kernel(layer):
    """Make `layer` the identity, which it is on the non-negative output of a ReLU."""
    kernel, bias = (np.zeros_like(array) for array in layer.get_weights())
    kernel[1, 1] = np.eye(len(bias))
    layer.set_weights([kernel, bias])


def match_epsilon(convolution, norm, epsilon):
    """Make `norm` equivalent to one with timm's `epsilon`, in inference and in training.

    Normalizing k·x with k²·epsilon gives what normalizing x with epsilon does. Taking the difference
    of the two from the stored variance would make it negative, and would not hold in training.
    """
    gain = np.sqrt(norm.epsilon / epsilon)
    convolution.set_weights([array * gain for array in convolution.get_weights()])
    scale, shift, mean, variance = norm.get_weights()
    norm.set_weights([scale, shift, mean * gain, variance * gain**2])


def copy_weights(layers, sources, is_rotated):
    """Copy the weights of `sources` in order. timm's classifier comes last, and is unused."""
    for index, (layer, source) in enumerate(zip(layers, sources[: len(layers)], strict=True)):
        tensors = [*source.parameters(recurse=False), *source.buffers(recurse=False)]
        arrays = [array.detach().numpy() for array in tensors if array.ndim]
        if isinstance(source, torch.nn.Conv2d):
            kernel = arrays[0].transpose(2, 3, 1, 0)
            arrays[0] = (kernel[::-1, ::-1] if is_rotated else kernel).reshape(layer.kernel.shape)
        elif isinstance(source, torch.nn.Linear):
            arrays[0] = arrays[0].T
        if getattr(layer, "use_bias", False) and len(arrays) == 1:
            arrays.append(np.zeros(layer.bias.shape))
        layer.set_weights(arrays)
        if isinstance(source, torch.nn.BatchNorm2d):
            match_epsilon(layers[index - 1], layer, source.eps)


def copy_unscaled_weights(body, layers, sources):
    """Copy pairs of convolution and batch normalization into a network whose norms have no scale.

    relu(γ·z + β) = |γ|·relu(sign(γ)·z + β / |γ|), so |γ| moves into the kernels that follow. Returns
    the factors that the output channels then lack.
    """
    scales = {}

    def find_scales(tensor):
        layer = tensor._keras_history.operation
        if isinstance(layer, keras.layers.InputLayer):
            return np.ones(tensor.shape[-1])
        if isinstance(layer, keras.layers.Concatenate):
            return np.concatenate([find_scales(part) for part in layer.input])
        return scales[layer.name] if layer.name in scales else find_scales(layer.input)

    for index in range(0, len(layers), 2):
        convolution, norm = layers[index : index + 2]
        source = {key: value.numpy() for key, value in sources[index + 1].state_dict().items()}
        signs = np.sign(source["weight"])
        scales[norm.name] = np.abs(source["weight"])
        kernel = sources[index].weight.detach().numpy().transpose(2, 3, 1, 0)
        convolution.set_weights([kernel * find_scales(convolution.input)[:, None] * signs])
        shift = source["bias"] / scales[norm.name]
        norm.set_weights([shift, source["running_mean"] * signs, source["running_var"]])
    return find_scales(body.outputs[0])


def merge_input_scaling(first, second, input_scaling, config):
    """Move the difference between the two networks' input scalings into the first layers."""
    scale, shift = input_scaling
    mean, deviation = np.array(config["mean"]), np.array(config["std"])
    gain = 1 / (255 * scale * deviation)
    kernel, *bias = first.get_weights()
    offset = np.einsum("hwco,c->o", kernel, -shift * gain - mean / deviation)
    kernel = kernel * gain[:, None]
    first.set_weights(
        [kernel[:, :, ::-1] if input_scaling is CAFFE else kernel, *(b + offset for b in bias)]
    )
    if not bias:
        second.moving_mean.assign(second.get_weights()[2] - offset)


def convert_model(name, timm_model):
    """Return the Keras network, and the factors by which timm's features exceed its own."""
    constructor = getattr(keras.applications, APPLICATIONS[name].constructor_name)
    port = PORTS[name]
    keras.backend.clear_session()  # Restarts the numbering of layers.
    body = constructor(include_top=False, weights=None, input_shape=(SIZE, SIZE, 3))
    layers = list_weighted_layers(body)
    if name == "inception-v3":
        return body, copy_unscaled_weights(body, layers, list(iter_weighted_modules(timm_model)))
    if name == "vgg19":
        for layer in [layer for layer in layers if layer.name.endswith("conv4")]:
            set_identity_kernel(layer)
            layers.remove(layer)
    copy_weights(layers, list(iter_weighted_modules(timm_model)), port.is_rotated)
    if port.input_scaling:
        merge_input_scaling(*layers[:2], port.input_scaling, timm_model.pretrained_cfg)
    return body, 1


def compute_conversion_error(name, timm_model, path, output_scales):
    """Return the relative error between the two networks' features, with equal padding values."""
    pixels, port = make_probe_images(SIZE), PORTS[name]
    values = pixels[:, ::-1, ::-1] if port.is_rotated else pixels
    if port.input_scaling:
        first, (scale, shift) = next(iter_weighted_modules(timm_model)), port.input_scaling
        edge, first.padding = first.padding[0], (0, 0)
        bordered = np.full((len(pixels), SIZE + 2 * edge, SIZE + 2 * edge, 3), -shift / scale)
        bordered[:, edge:-edge, edge:-edge] = values
        values = bordered
    values = (values / 255 - timm_model.pretrained_cfg["mean"]) / timm_model.pretrained_cfg["std"]
    # Keras excludes the padding from an average, and torch includes it.
    average_pool = partial(torch.nn.functional.avg_pool2d, count_include_pad=False)
    with torch.inference_mode(), patch("torch.nn.functional.avg_pool2d", average_pool):
        maps = timm_model.forward_features(torch.from_numpy(values).float().permute(0, 3, 1, 2))
        if name == "convnext-tiny":  # Keras's base ends with the norm that timm keeps in its top.
            maps = timm_model.head.norm(maps)
    keras_maps = APPLICATIONS[name].build_stages(str(path), SIZE)(pixels)[-1]
    return compute_relative_error(
        output_scales * keras.ops.convert_to_numpy(keras_maps).mean((1, 2)),
        maps.mean((2, 3)).numpy(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PORTS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PORTS):
        parser.error(f"there is no port of {', '.join(sorted(unknown))}")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or PORTS:
        path = arguments.directory / f"{name}.weights.h5"
        if path.exists():
            continue
        timm_model, unchecked_path = load_timm_model(name), path.with_name(f"unchecked-{path.name}")
        body, output_scales = convert_model(name, timm_model)
        body.save_weights(unchecked_path)
        error = compute_conversion_error(name, timm_model, unchecked_path, output_scales)
        print(f"{path}: {error:.4%} from timm's features", flush=True)
        if not error < 0.001:
            raise SystemExit(f"{unchecked_path} does not compute timm's features.")
        unchecked_path.replace(path)


if __name__ == "__main__":
    main()
