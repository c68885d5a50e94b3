"""The standard ImageNet networks in Keras, each with its own input size and normalization."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from featboost.backbones.alexnet_googlenet import BUILDERS
from featboost.backbones.spec import Backbone, backbones
from featboost.backbones.weights import calibrate_batch_norm, load_weights_file, randomize_weights
from featboost.config import Pooling
from featboost.errors import FeatboostError, Option

if TYPE_CHECKING:
    import keras

_IMAGENET_MEAN_BGR = np.array([103.939, 116.779, 123.68], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Application:
    """A network of keras.applications or of `alexnet_googlenet`.

    Attributes
    ----------
    name : str
        The backbone's name.
    constructor_name : str
        A function of keras.applications, or a key of `BUILDERS`.
    size : int
        The edge length of the input in pixels.
    scaling : {"caffe", "unit", "inside"}
        The input normalization: BGR minus the ImageNet mean, -1 to 1, or built into the network.
    stage_layer_names : tuple of str
        The last layer of each stage but the final one, which is the network's output.
    timm_equivalent : str or None
        The same architecture in timm.
    """

    name: str
    constructor_name: str
    size: int
    scaling: Literal["caffe", "unit", "inside"]
    stage_layer_names: tuple[str, ...]
    timm_equivalent: str | None

    def build_stages(self, weights: str, size: int | None = None) -> keras.Model:
        """Return a model from uint8 pixels to the list of its stages' feature maps."""
        import keras

        from featboost.backbones.layers import make_pixel_input

        size = size or self.size
        body = self._build_body(weights, size)
        pixels, values = make_pixel_input(size)
        if self.scaling == "caffe":
            values = keras.ops.flip(values, axis=3) - _IMAGENET_MEAN_BGR
        elif self.scaling == "unit":
            values = values / 127.5 - 1
        outputs = [body.get_layer(name).output for name in self.stage_layer_names] + body.outputs
        stages = keras.Model(body.inputs[0], outputs, name=body.name)
        model = keras.Model(pixels, stages(values))
        if weights == "random":
            randomize_weights(body)
            calibrate_batch_norm(stages, keras.Model(pixels, values))
        return model

    def build(self, weights: str, pooling: Pooling) -> keras.Model:
        """Return a model from uint8 pixels to features."""
        import keras

        from featboost.backbones.layers import pool_stages

        stages = self.build_stages(weights)
        return keras.Model(stages.inputs[0], pool_stages(stages.outputs, pooling))

    def _build_body(self, weights: str, size: int) -> keras.Model:
        import keras

        shape = (size, size, 3)
        if self.constructor_name in BUILDERS:
            if weights == "imagenet":
                raise self._make_missing_weights_error("Keras publishes none for it")
            body = BUILDERS[self.constructor_name](shape)
        else:
            constructor = getattr(keras.applications, self.constructor_name)
            if weights == "imagenet":
                try:
                    return constructor(include_top=False, weights="imagenet", input_shape=shape)
                except Exception as error:  # Keras raises a bare Exception for a failed download.
                    raise self._make_missing_weights_error(
                        "they are not in Keras's cache, and no download was possible"
                    ) from error
            body = constructor(include_top=False, weights=None, input_shape=shape)
        if weights != "random":
            load_weights_file(body, weights)
            if self.constructor_name.startswith("EfficientNetB"):
                _fix_efficientnet_scaling(body)
        return body

    def _make_missing_weights_error(self, cause: str) -> FeatboostError:
        alternative = Option("backbone", f"timm:{self.timm_equivalent or 'resnet18.a1_in1k'}")
        if self.timm_equivalent:
            hint = f"Or use the same architecture from the Hugging Face hub: {alternative}"
        else:
            hint = f"timm has no equivalent; try {alternative}"
        return FeatboostError(
            f"There are no ImageNet weights for {self.name} here: {cause}.\n"
            "Offline, pass a Keras weights file of the network without its top: "
            f"{Option('weights', 'FILE.h5')}\n{hint}\n"
            f"For timing only, pass {Option('weights', 'random')}."
        )


def _fix_efficientnet_scaling(body: keras.Model) -> None:
    """Keras's ImageNet files store the std as the variance; Keras corrects that on download only."""
    import keras

    layer = next(layer for layer in body.layers if isinstance(layer, keras.layers.Normalization))
    if np.allclose(keras.ops.convert_to_numpy(layer.adapt_variance), _IMAGENET_STD, atol=1e-4):
        layer.adapt_variance.assign(_IMAGENET_STD**2)
        layer.finalize_state()


def _format_names(template: str, *values: object) -> tuple[str, ...]:
    return tuple(template.format(value) for value in values)


_VGG_STAGE_LAYERS = _format_names("block{}_pool", 2, 3, 4)

# fmt: off
APPLICATIONS = {
    application.name: application
    for application in (
        Application("vgg16", "VGG16", 224, "caffe", _VGG_STAGE_LAYERS, "vgg16.tv_in1k"),
        Application("vgg19", "VGG19", 224, "caffe", _VGG_STAGE_LAYERS, "vgg19.tv_in1k"),
        Application("alexnet", "alexnet", 227, "unit", ("pool1", "pool2", "conv4"), None),
        Application("googlenet", "googlenet", 224, "unit",
                    ("conv2", "inception_3b", "inception_4e"), None),
        Application("inception-resnet-v2", "InceptionResNetV2", 299, "unit",
                    ("block35_10_ac", "block17_20_ac"), "inception_resnet_v2.tf_in1k"),
        Application("resnet50", "ResNet50", 224, "caffe",
                    _format_names("conv{}_out", "2_block3", "3_block4", "4_block6"), "resnet50.a1_in1k"),
        Application("inception-v3", "InceptionV3", 299, "unit",
                    ("mixed2", "mixed7"), "inception_v3.tf_in1k"),
        Application("mobilenet", "MobileNet", 224, "unit",
                    _format_names("conv_pw_{}_relu", 3, 5, 11), "mobilenetv1_100.ra4_e3600_r224_in1k"),
        Application("mobilenet-v3-small", "MobileNetV3Small", 224, "inside",
                    ("expanded_conv_project_bn", *_format_names("expanded_conv_{}_add", 2, 7)),
                    "mobilenetv3_small_100.lamb_in1k"),
        Application("mobilenet-v3-large", "MobileNetV3Large", 224, "inside",
                    _format_names("expanded_conv_{}_add", 2, 5, 11), "mobilenetv3_large_100.ra_in1k"),
        Application("efficientnet-b5", "EfficientNetB5", 456, "inside",
                    _format_names("block{}_add", "2e", "3e", "5g"), "tf_efficientnet_b5.aa_in1k"),
        Application("efficientnet-b7", "EfficientNetB7", 600, "inside",
                    _format_names("block{}_add", "2g", "3g", "5j"), "tf_efficientnet_b7.aa_in1k"),
        Application("efficientnet-v2-b0", "EfficientNetV2B0", 224, "inside",
                    _format_names("block{}_add", "2b", "3b", "5e"), "tf_efficientnetv2_b0.in1k"),
        Application("convnext-tiny", "ConvNeXtTiny", 224, "inside",
                    _format_names("convnext_tiny_stage_{}_identity", "0_block_2", "1_block_2", "2_block_8"),
                    "convnext_tiny.fb_in1k"),
    )
}
# fmt: on

for _application in APPLICATIONS.values():
    _summary = f"Keras, {_application.size} px"
    if _application.timm_equivalent:
        _summary += f"; equivalent to timm:{_application.timm_equivalent}"
    backbones[_application.name] = Backbone(
        _application.name, _summary, _application.build, weights="imagenet"
    )
