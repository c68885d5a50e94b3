"""Time a training epoch beside the same steps on tensors in memory, and beside ImageDataGenerator.

    python benchmarks/training_input.py DATA [--backbone lite-v2] [--steps 300]

DATA is a directory of class directories. All three feed one compiled network; featboost and
ImageDataGenerator apply the augmentation of pipelines/cnn-bilstm.toml.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

from featboost.execution import ExecutionContext
from featboost.recipes import read_recipe, update_recipe
from featboost.samples import find_samples
from featboost.targets import TARGETS
from featboost.training import session
from featboost.training.batches import EpochDataset
from featboost.training.data_split import TrainingSplit
from featboost.training.image_cache import open_image_cache
from featboost.training.loop import TrainingLoop
from featboost.training.network_spec import NetworkSpec
from featboost.training.objectives import LABEL_OUTPUT, Objective, select_targets

RECIPE_PATH = Path(__file__).parents[1] / "pipelines" / "cnn-bilstm.toml"
BASELINE = "tensors in memory"


def iter_image_data_generator(data_directory, options, size):
    # Keras 3 has it only here and in tf.keras.
    from keras.src.legacy.preprocessing.image import ImageDataGenerator

    generator = ImageDataGenerator(
        rotation_range=options.rotation,
        zoom_range=options.zoom,
        width_shift_range=options.shift,
        height_shift_range=options.shift,
        shear_range=options.shear,
        horizontal_flip=True,
    )
    batches = generator.flow_from_directory(
        data_directory, (size, size), class_mode="sparse", batch_size=options.batch_size
    )
    for pixels, labels in batches:
        if len(labels) == options.batch_size:
            targets = {LABEL_OUTPUT: labels.astype(np.int32)}
            yield pixels.astype(np.uint8), targets, {LABEL_OUTPUT: np.ones(len(labels), np.float32)}


def build_inputs(loop, data_directory, generator_step_count):
    """Return, by name, a function that runs one input pipeline, and its step count."""
    model, options, rows = loop.student.model, loop.options, loop.data_split.train_rows
    tensors = np.array(loop.pixels)
    targets, weights = select_targets(loop.objectives, rows)
    generator = iter_image_data_generator(data_directory, options, loop.network_spec.size)
    dataset = EpochDataset(loop.pixels, rows, loop.objectives, options, (0, 0), thread_count=1)
    step_count = len(dataset)
    fit_options = {"verbose": 0, "shuffle": False}

    def fit_tensors():
        model.fit(tensors, targets, options.batch_size, sample_weight=weights, **fit_options)

    def fit_generator():
        model.fit(generator, steps_per_epoch=generator_step_count, **fit_options)

    def read_dataset():
        for index in range(step_count):
            dataset[index]

    def read_generator():
        for _ in range(generator_step_count):
            next(generator)

    return {
        BASELINE: (fit_tensors, step_count),
        "featboost": (lambda: loop.train_epoch(1), step_count),
        "ImageDataGenerator": (fit_generator, generator_step_count),
        "featboost's batches alone, one thread": (read_dataset, step_count),
        "ImageDataGenerator's batches alone": (read_generator, generator_step_count),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="lite-v2")
    parser.add_argument("--steps", type=int, default=300, help="per epoch")
    parser.add_argument("--generator-steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    recipe = update_recipe(read_recipe(RECIPE_PATH), {"extractor.backbone": arguments.backbone})
    network_spec = NetworkSpec.from_recipe(recipe, recipe.train)
    context = ExecutionContext.from_options(recipe.threads)
    samples = find_samples(arguments.data, recipe.data)
    step_count = min(arguments.steps, len(samples) // recipe.train.batch_size)
    rows = np.arange(step_count * recipe.train.batch_size)
    samples = samples.subset(np.random.RandomState(0).permutation(len(samples))[rows])
    data_split = TrainingSplit(samples, TARGETS["class"], rows, rows[:0], rows, None)
    objective = Objective(
        data_split.labels.astype(np.int32),
        np.ones(len(rows), np.float32),
        len(samples.classes),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "cross-entropy",
    )

    start_time = time.perf_counter()
    with open_image_cache(samples, rows, network_spec.size, recipe, context) as image_cache:
        print(f"Decoding {len(rows):,} images, once: {time.perf_counter() - start_time:.2f} s")
        with session.use_device(recipe, context.thread_count) as device:
            loop = TrainingLoop.from_parts(
                network_spec,
                network_spec.build(),
                image_cache.pixels,
                data_split,
                {LABEL_OUTPUT: objective},
                recipe,
                context,
            )
            inputs = build_inputs(loop, arguments.data, arguments.generator_steps)
            step_seconds = {name: [] for name in inputs}
            for _ in range(1 + arguments.repeats):
                for name, (run, count) in inputs.items():
                    start_time = time.perf_counter()
                    run()
                    step_seconds[name].append((time.perf_counter() - start_time) / count)
    print(
        f"{network_spec.name} on the {device}, {context.thread_count} threads, {step_count} steps"
    )
    # The first repeat compiles. Of the others, the fastest has the least interference.
    best_seconds = {name: min(seconds[1:]) for name, seconds in step_seconds.items()}
    for name, seconds in best_seconds.items():
        print(f"{name}: {seconds * 1000:.2f} ms per step, {seconds / best_seconds[BASELINE]:.2f}×")


if __name__ == "__main__":
    main()
