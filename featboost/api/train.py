"""`featboost train`."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec import structs

from featboost.api.extract import (
    apply_study_window,
    extract_features,
    find_current_store_path,
    load_samples,
)
from featboost.api.options import (
    Data,
    resolve_recipe,
)
from featboost.api.output_directory import OutputDirectory
from featboost.api.output_paths import RUN_DIRECTORY, get_data_name, make_slug, reserve_path
from featboost.api.results import Run
from featboost.api.run_writer import (
    BACKBONE_FILE,
    prepare_run_directory,
    stage_run,
    write_json,
    write_run,
)
from featboost.auditing.likely_sites import check_likely_sites
from featboost.backbones import import_keras
from featboost.config import ExtractorOptions, Recipe, TrainOptions
from featboost.engines import Graph, find_graph
from featboost.engines.archive import MODEL_FILE, is_model_file
from featboost.engines.gpu import hide_gpu
from featboost.errors import FeatboostError, Option
from featboost.evaluation.results import Evaluation
from featboost.evaluation.selection import describe_skipped_files
from featboost.execution import ExecutionContext
from featboost.extraction.training_overlap import (
    assign_duplicate_groups,
    mark_training_overlap,
    save_training_index,
)
from featboost.images import compute_content_hash
from featboost.keywords import TrainKeywords
from featboost.model.serialization import save_backbone
from featboost.recipes import update_recipe
from featboost.samples import Samples
from featboost.store import FeatureStore
from featboost.system import (
    OnEpoch,
    Progress,
    StrPath,
    disable_stderr,
    discard_progress,
)
from featboost.training.checkpoint import CHECKPOINT_PATTERN, make_checkpoint_name, write_weights
from featboost.training.data_split import make_training_split, select_training_samples
from featboost.training.image_cache import ImageCache, open_image_cache
from featboost.training.network_spec import NetworkSpec
from featboost.training.teacher import compute_teacher_targets

if TYPE_CHECKING:
    from featboost.training.session import TrainingResult


def train(
    source: Data | None = None,
    *,
    output: StrPath | None = None,
    data: Data | None = None,
    progress: Progress = discard_progress,
    on_epoch: OnEpoch | None = None,
    **options: Unpack[TrainKeywords],
) -> Run:
    """Train a network end to end, or distil a large one into a small one.

    The label is a class, a grade, a number or survival. The same call resumes an interrupted one.

    Parameters
    ----------
    source : path or DataFrame, optional
        A directory, a manifest or a recipe.
    output : path, optional
        The run directory. The default is a new one in runs/.
    data : path or DataFrame, optional
        The images for a recipe.
    progress, on_epoch : callable, optional
        Called with (stage, completed, total), and after each epoch with (epoch, scores).
    **options
        The flags of `featboost train`, such as `backbone`, `teacher`, `target` and `epochs`.

    Returns
    -------
    Run
        For unlabelled images it has no scores, and its directory holds backbone.featboost.

    Examples
    --------
    >>> featboost.train("tiles", backbone="lite-v0", size=32, epochs=1).metrics.training.best_epoch
    1
    """
    recipe = resolve_recipe(source, data, options, TrainKeywords)
    return train_network(recipe, None if output is None else Path(output), progress, on_epoch)


def train_network(
    recipe: Recipe, output: Path | None, progress: Progress, on_epoch: OnEpoch | None
) -> Run:
    """Run the training that `recipe` describes, and write its run directory."""
    options = recipe.train or TrainOptions()
    recipe = structs.replace(recipe, train=options)
    context = ExecutionContext.from_options(recipe.threads, progress, recipe.extractor.device)
    initial_graph = _find_trained_graph(recipe.extractor.weights)
    if initial_graph and initial_graph.card.named == recipe.extractor.backbone:
        recipe = update_recipe(recipe, {"extractor.backbone": initial_graph.card.backbone})
    # Validate the inputs before the slow steps: importing Keras, the teacher and decoding.
    network_spec = NetworkSpec.from_recipe(recipe, options)
    run_name = make_slug(f"{get_data_name(recipe)}-{network_spec.name}")
    prepare_run_directory(output, run_name, recipe)
    samples = load_samples(recipe)
    recipe = apply_study_window(recipe, samples)
    all_samples, rows = select_training_samples(samples, recipe, options)

    # With the torch backend, importing Keras initializes any visible GPU.
    with disable_stderr(), nullcontext() if context.use_gpu else hide_gpu():
        import_keras()
        from featboost.training import session
        from featboost.training.loop import TrainingLoop
        from featboost.training.objectives import build_objectives

    with session.use_device(recipe, context.thread_count) as device, ExitStack() as stack:
        parts = session.build_initial_network(network_spec, initial_graph)
        teacher = _load_teacher_store(options.teacher, samples, recipe, context)
        teacher_graph = _find_trained_graph(teacher.card.network.weights) if teacher else None
        source_graphs = [graph for graph in (initial_graph, teacher_graph) if graph]
        image_cache = stack.enter_context(
            open_image_cache(all_samples, rows, network_spec.size, recipe, context)
        )
        grouped = _assign_groups(image_cache, source_graphs, recipe, context)
        data_split = make_training_split(
            grouped, image_cache.rows, all_samples.classes, recipe, options
        )
        teacher_targets = None
        source_hashes = [_hash_weights(recipe.extractor.weights)]
        if teacher:
            teacher_targets = compute_teacher_targets(teacher, data_split, recipe.seed)
            source_hashes.append(teacher.card.fingerprint)
        objectives = build_objectives(data_split, teacher_targets, options)

        checkpoint_name = make_checkpoint_name(recipe, data_split, source_hashes)
        directory = stack.enter_context(_lock_run_directory(output, run_name, checkpoint_name))
        checkpoint_path = directory / checkpoint_name
        model_path = directory.absolute() / (MODEL_FILE if data_split.split else BACKBONE_FILE)
        loop = TrainingLoop.from_parts(
            network_spec, parts, image_cache.pixels, data_split, objectives, recipe, context
        )
        result = session.run_training(
            loop, checkpoint_path, model_path, source_graphs, recipe, device, on_epoch
        )
        development_samples = data_split.samples.subset(data_split.development_rows)
        save_training_index(result.graph.card.weights_id, development_samples)
        recipe = update_recipe(recipe, {"data.path": recipe.data.path or samples.root})
        run = _write_training_run(result, recipe, directory, progress)
        checkpoint_path.unlink()
    return run


def _write_training_run(
    result: TrainingResult, recipe: Recipe, directory: Path, progress: Progress
) -> Run:
    run_result = result.run_result
    with stage_run(OutputDirectory(directory, is_new=False), recipe) as staging_directory:
        if run_result:
            run_result = check_likely_sites(run_result)
            run_result = write_run(run_result, recipe, staging_directory, progress, result.grad_cam)
        else:
            save_backbone(result.graph, staging_directory / BACKBONE_FILE)
        write_weights(result.weights, result.graph.card.weights_id, staging_directory)
        write_json(result.record, staging_directory / "training.json")
    if run_result:
        return Run(directory, run_result.metrics, run_result.model)
    return Run(directory, Evaluation(training=result.record, notes=result.record.notes))


def _assign_groups(
    image_cache: ImageCache, source_graphs: list[Graph], recipe: Recipe, context: ExecutionContext
) -> Samples:
    """Find near-duplicates, and mark the images that `source_graphs` were trained on."""
    samples = image_cache.samples
    notes = list(describe_skipped_files(image_cache.skipped_paths))
    if recipe.data.grouping:
        samples = assign_duplicate_groups(samples, recipe.pixels, context)
    for graph in source_graphs:
        samples, overlap_notes = mark_training_overlap(
            samples,
            set(graph.training_hashes),
            graph.card.weights_id,
            recipe.pixels,
            context,
        )
        notes += overlap_notes
    return replace(samples, notes=(*samples.notes, *notes))


def _load_teacher_store(
    teacher: str | None, samples: Samples, recipe: Recipe, context: ExecutionContext
) -> FeatureStore | None:
    """Open the store `teacher`, or extract one with the backbone or model file `teacher`."""
    if not teacher:
        return None
    if teacher.lower().endswith(".h5"):
        return FeatureStore(teacher)
    # "auto", since a model file's graph runs on the CPU wherever the student trains.
    extractor = ExtractorOptions(device="auto" if context.use_gpu else "cpu")
    if is_model_file(teacher):
        extractor = structs.replace(extractor, weights=teacher)
    else:
        extractor = structs.replace(extractor, backbone=teacher)
    recipe = structs.replace(recipe, extractor=extractor)
    store_path = find_current_store_path(recipe, samples)
    return extract_features(store_path, samples, recipe, context.progress).store


def _find_trained_graph(weights: str | None) -> Graph | None:
    return find_graph(ExtractorOptions(weights=weights)) if is_model_file(weights) else None


def _hash_weights(weights: str | None) -> str:
    return compute_content_hash(weights) if weights and Path(weights).is_file() else weights or ""


def _iter_run_directories(
    output: Path | None, run_name: str, checkpoint_name: str
) -> Iterator[Path]:
    """Yield `output`; or else the unfinished runs of this training, and then a new directory."""
    if output:
        yield output
        return
    for path in sorted(RUN_DIRECTORY.glob(f"{glob.escape(run_name)}*/{checkpoint_name}")):
        yield path.parent
    yield reserve_path(RUN_DIRECTORY / run_name)


@contextmanager
def _lock_run_directory(output: Path | None, run_name: str, checkpoint_name: str) -> Iterator[Path]:
    """Yield the first candidate directory that no other training has locked."""
    from filelock import FileLock, Timeout

    for directory in _iter_run_directories(output, run_name, checkpoint_name):
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".training.lock", timeout=0)
        with suppress(Timeout):
            lock.acquire()
            break
    else:
        raise FeatboostError(
            f"Another training is running in {directory}. Choose another {Option('output')}."
        )
    try:
        for path in directory.glob(CHECKPOINT_PATTERN.format("?" * 16)):
            if path.name != checkpoint_name:
                raise FeatboostError(
                    f"{path} is from an unfinished training with other images or settings.\n"
                    f"Repeat that training to resume it, delete the file, or choose another "
                    f"{Option('output')}."
                )
        yield directory
    finally:
        lock.release()
