"""AlexNet and GoogLeNet without their dense tops. Keras Applications includes neither."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import keras

# The filter counts of each module's 1×1, 3×3 (reduce, full), 5×5 (reduce, full) and pool branches.
_INCEPTION_MODULES = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def build_alexnet(input_shape: tuple[int, int, int]) -> keras.Model:
    """Build the network of Krizhevsky et al. (2012), in one tower, without response normalization."""
    import keras
    from keras import layers

    image = keras.Input(input_shape)
    maps = layers.Conv2D(96, 11, strides=4, activation="relu", name="conv1")(image)
    maps = layers.MaxPool2D(3, 2, name="pool1")(maps)
    maps = _convolve(maps, 256, 5, name="conv2")
    maps = layers.MaxPool2D(3, 2, name="pool2")(maps)
    maps = _convolve(maps, 384, 3, name="conv3")
    maps = _convolve(maps, 384, 3, name="conv4")
    maps = _convolve(maps, 256, 3, name="conv5")
    maps = layers.MaxPool2D(3, 2, name="pool5")(maps)
    return keras.Model(image, maps, name="alexnet")


def build_googlenet(input_shape: tuple[int, int, int]) -> keras.Model:
    """Build the network of Szegedy et al. (2015), without response normalization or auxiliary heads."""
    import keras
    from keras import layers

    image = keras.Input(input_shape)
    maps = _max_pool(_convolve(image, 64, 7, strides=2), strides=2)
    maps = _convolve(_convolve(maps, 64, 1), 192, 3, name="conv2")
    for name, widths in _INCEPTION_MODULES.items():
        width_1x1, reduce_3x3, width_3x3, reduce_5x5, width_5x5, pool_width = widths
        if name.endswith("a"):
            maps = _max_pool(maps, strides=2)
        branches = [
            _convolve(maps, width_1x1, 1),
            _convolve(_convolve(maps, reduce_3x3, 1), width_3x3, 3),
            _convolve(_convolve(maps, reduce_5x5, 1), width_5x5, 5),
            _convolve(_max_pool(maps, strides=1), pool_width, 1),
        ]
        maps = layers.Concatenate(name=f"inception_{name}")(branches)
    return keras.Model(image, maps, name="googlenet")


def _convolve(
    maps: keras.KerasTensor,
    filters: int,
    kernel_size: int,
    strides: int = 1,
    name: str | None = None,
) -> keras.KerasTensor:
    from keras import layers

    return layers.Conv2D(filters, kernel_size, strides, "same", activation="relu", name=name)(maps)


def _max_pool(maps: keras.KerasTensor, strides: int) -> keras.KerasTensor:
    from keras import layers

    return layers.MaxPool2D(3, strides, padding="same")(maps)


BUILDERS = {"alexnet": build_alexnet, "googlenet": build_googlenet}
