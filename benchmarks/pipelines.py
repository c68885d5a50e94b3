"""Time one pipeline from files to features, and print its steady-state rate as JSON.

Each pipeline runs in its own process, so that none inherits another's threads or memory. For the
backbone `proposed`, the baselines run the paper's four convolutions, which are cheaper.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, pairwise, product

import numpy as np
from common import list_jpegs

from featboost.backbones import find_backbone
from featboost.system import resolve_thread_count

THREAD_COUNT = resolve_thread_count()
PAPER_SIZE = 224
PAPER_FILTER_COUNTS = (32, 64, 128, 256)


def open_extractor(args):
    from featboost.config import ExtractorOptions, PixelOptions
    from featboost.extraction import Extractor

    options = ExtractorOptions(
        backbone=args.backbone,
        weights=args.weights,
        pooling=args.pooling,
        precision=args.precision,
        device=args.device,
    )
    extractor = Extractor.from_options(options, PixelOptions(), THREAD_COUNT)
    args.precision = extractor.card.precision
    return extractor


def build_featboost_pipeline(args):
    from featboost.samples import Samples

    extractor = open_extractor(args)

    def embed_files(paths):
        load_image = extractor.make_loader(Samples.from_paths("", paths))
        return extractor.embed_all(len(paths), load_image).features

    return embed_files


def build_decoding_pipeline(args):
    """featboost's decoding without a network: an upper bound on its rate."""
    from featboost.images import read_pixels

    def decode_files(paths):
        return [read_pixels(path, 224)[0][0, 0].copy() for path in paths]

    pool = ThreadPoolExecutor(THREAD_COUNT)
    return lambda paths: np.concatenate(
        list(pool.map(decode_files, batched(paths, 16, strict=False)))
    )


def decode_on_gpu(paths, size):
    """Decode JPEGs of one shape with nvJPEG, and return them as N × size × size × 3 uint8."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    images = decode_jpeg([read_file(path) for path in paths], ImageReadMode.RGB, device="cuda")
    resized = torch.nn.functional.interpolate(
        torch.stack(images).float(), (size, size), mode="bilinear", antialias=True
    )
    return resized.round().to(torch.uint8).permute(0, 2, 3, 1)


def build_gpu_decoding_pipeline(args):
    """nvJPEG without a network: an upper bound on the rate of a pipeline that uses it."""
    return lambda paths: np.concatenate(
        [
            decode_on_gpu(batch, 224)[:, 0, 0].cpu().numpy()
            for batch in batched(paths, args.batch_size, strict=False)
        ]
    )


def build_keras_model(args):
    if args.backbone != "proposed":
        backbone = find_backbone(args.backbone)
        return backbone.build(args.weights or backbone.weights, backbone.pooling)
    import keras
    from keras import layers

    from featboost.backbones.layers import make_pixel_input, pool_stages

    pixels, maps = make_pixel_input(PAPER_SIZE)
    maps = layers.Rescaling(1 / 255)(maps)
    convolutions = [
        layers.Conv2D(PAPER_FILTER_COUNTS[0], 11, strides=4, activation="relu"),
        *(
            layers.Conv2D(count, 3, padding="same", activation="relu")
            for count in PAPER_FILTER_COUNTS[1:]
        ),
    ]
    for convolution in convolutions:
        maps = layers.MaxPool2D(2)(convolution(maps))
    return keras.Model(pixels, pool_stages([maps], "last"))


def build_torch_model(args):
    """Return the network, its input size, and the mean and std of its input."""
    from torch import nn

    if args.backbone == "proposed":
        convolutions = [
            nn.Conv2d(3, PAPER_FILTER_COUNTS[0], 11, stride=4),
            *(nn.Conv2d(*counts, 3, padding=1) for counts in pairwise(PAPER_FILTER_COUNTS)),
        ]
        stages = [nn.Sequential(layer, nn.ReLU(), nn.MaxPool2d(2)) for layer in convolutions]
        model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        return model, PAPER_SIZE, (0, 0, 0), (1, 1, 1)
    import timm

    model = timm.create_model(
        args.backbone.removeprefix("timm:"),
        pretrained=args.weights != "random",
        pretrained_cfg_overlay={"file": args.weights} if args.weights else None,
        num_classes=0,
    )
    config = timm.data.resolve_model_data_config(model)
    return model, config["input_size"][-1], config["mean"], config["std"]


def build_paper_pipeline(args):
    """The paper's recipe: an imread loop, then `predict`."""
    import cv2

    model = build_keras_model(args)
    shape = model.input_shape[1:3]

    def embed_files(paths):
        images = [
            cv2.cvtColor(cv2.resize(cv2.imread(path), shape), cv2.COLOR_BGR2RGB) for path in paths
        ]
        return model.predict(np.array(images), verbose=0)

    return embed_files


def build_tf_data_pipeline(args):
    """Parallel DCT-scaled decoding, prefetching and a traced graph."""
    import tensorflow as tf

    model = build_keras_model(args)
    size = model.input_shape[1]
    file_size = int(tf.image.extract_jpeg_shape(list_jpegs(args.directory)[0].read_bytes())[0])
    ratio = max([1] + [ratio for ratio in (2, 4, 8) if file_size // ratio >= size])

    def load_image(path):
        data = tf.io.read_file(path)
        image = tf.io.decode_jpeg(data, 3, ratio, fancy_upscaling=False, dct_method="INTEGER_FAST")
        if file_size // ratio != size:
            image = tf.cast(tf.image.resize(image, (size, size)), tf.uint8)
        return tf.ensure_shape(image, (size, size, 3))

    forward = tf.function(
        lambda batch: model(batch, training=False),
        input_signature=[tf.TensorSpec((None, size, size, 3), tf.uint8)],
        jit_compile=args.compile,
    )

    def embed_files(paths):
        images = tf.data.Dataset.from_tensor_slices(paths).map(load_image, tf.data.AUTOTUNE)
        batches = images.batch(args.batch_size).prefetch(2)
        return np.concatenate([forward(batch).numpy() for batch in batches])

    return embed_files


class PillowDataset:
    def __init__(self, paths, size):
        self.paths = paths
        self.size = size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize((self.size, self.size), Image.Resampling.BILINEAR))


def build_data_loader_pipeline(args):
    """Pillow in a torch DataLoader, into torch (channels last, uint8 transfers) or into Keras."""
    import torch

    device = "cuda" if args.device == "gpu" else "cpu"
    if args.backbone == "proposed" or args.backbone.startswith("timm:"):
        model, size, *scaling = build_torch_model(args)
        model = model.eval().to(device, memory_format=torch.channels_last)
        mean, std = 255 * torch.tensor(scaling, device=device).view(2, 3, 1, 1)
        half_dtype = {"bf16": torch.bfloat16, "f16": torch.float16}.get(args.precision)

        @torch.inference_mode()
        def forward(batch):
            with torch.autocast(device, half_dtype or torch.bfloat16, enabled=bool(half_dtype)):
                images = (batch.to(device, non_blocking=True).permute(0, 3, 1, 2) - mean) / std
                return model(images).float().cpu().numpy()
    else:
        model = build_keras_model(args)
        size = model.input_shape[1]

        def forward(batch):
            return model.predict_on_batch(batch.numpy())

    def embed_files(paths):
        loader = torch.utils.data.DataLoader(
            PillowDataset(paths, size),
            args.batch_size,
            num_workers=args.worker_count,
            pin_memory=device == "cuda",
            # Python's default start method would import torch again in every worker.
            multiprocessing_context="fork" if args.worker_count else None,
        )
        return np.concatenate([forward(batch) for batch in loader])

    return embed_files


def build_transformers_pipeline(args):
    """The model card's recipe for an hf: backbone, in batches: its image processor, then the model."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    torch.set_num_threads(THREAD_COUNT)
    name = args.backbone.removeprefix("hf:")
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name).eval()

    @torch.inference_mode()
    def embed_batch(paths):
        images = [Image.open(path).convert("RGB") for path in paths]
        return model(**processor(images, return_tensors="pt")).pooler_output.numpy()

    return lambda paths: np.concatenate(
        [embed_batch(batch) for batch in batched(paths, args.batch_size, strict=False)]
    )


PIPELINE_BUILDERS = {
    "featboost": build_featboost_pipeline,
    "decode_only": build_decoding_pipeline,
    "gpu_decode_only": build_gpu_decoding_pipeline,
    "paper": build_paper_pipeline,
    "tf_data": build_tf_data_pipeline,
    "data_loader": build_data_loader_pipeline,
    "transformers": build_transformers_pipeline,
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", choices=PIPELINE_BUILDERS)
    parser.add_argument("directory")
    parser.add_argument("--backbone", default="proposed")
    parser.add_argument("--weights")
    parser.add_argument("--pooling")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, nargs="+", default=[32], help="the fastest is used")
    parser.add_argument("--workers", type=int, nargs="+", default=[0], help="the fastest is used")
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--compile", action="store_true", help="use XLA")
    parser.add_argument("--save", help="make one untimed pass, into this HDF5 file")
    return parser.parse_args()


def main():
    args = parse_arguments()
    paths = [os.fspath(path) for path in list_jpegs(args.directory)]
    settings = list(product(args.batch, args.workers))
    args.batch_size, args.worker_count = settings[0]
    embed_files = PIPELINE_BUILDERS[args.pipeline](args)
    if args.save:
        import h5py

        with h5py.File(args.save, "w") as file:
            file["features"] = embed_files(paths)
        return

    def measure_rate(setting, file_count):
        args.batch_size, args.worker_count = setting
        start_time = time.perf_counter()
        assert len(embed_files(paths[:file_count])) == file_count
        return file_count / (time.perf_counter() - start_time)

    for setting in settings:
        measure_rate(setting, min(2 * setting[0], len(paths)))
    best_setting = settings[0]
    if len(settings) > 1:
        best_setting = max(settings, key=lambda setting: measure_rate(setting, len(paths) // 2))
    rate = statistics.median(measure_rate(best_setting, len(paths)) for _ in range(args.repeats))
    batch_size, worker_count = best_setting
    print(
        json.dumps(
            {
                "rate": rate,
                "batch": batch_size,
                "workers": worker_count,
                "precision": args.precision,
            }
        )
    )


if __name__ == "__main__":
    main()
