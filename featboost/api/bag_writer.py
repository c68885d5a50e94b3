"""Writes the heat maps of a run's test bags, and collects what its report shows of them."""

from pathlib import Path

import numpy as np

from featboost.api.heatmap_writer import HEAT_MAP_DIRECTORY_NAME, HeatMapWriter
from featboost.evaluation.run_result import RunResult
from featboost.evaluation.top_tiles import (
    find_top_tiles,
    iter_test_blocks,
    predict_test_block,
    select_examples,
)
from featboost.execution import ExecutionContext
from featboost.model import Model
from featboost.report.bag_panels import BagSection, build_bag_panel, format_top_instances
from featboost.samples.table import IndexArray
from featboost.system import open_thread_pool


def write_test_bags(
    result: RunResult,
    error_indices: IndexArray,
    include_images: bool,
    run_directory: Path,
    context: ExecutionContext,
) -> tuple[BagSection, list[str]]:
    """Score every test instance once, by the pipeline of its fold.

    Returns
    -------
    section : BagSection
        Empty unless `include_images`. It has a panel for each of `error_indices`.
    notes : list of str
    """
    from featboost.heads.head import limit_threads

    section = BagSection(select_examples(result, error_indices) if include_images else [])
    panel_indices = {*section.example_indices, *error_indices.tolist()}
    retained_paths: dict[int, str] = {}
    writer = HeatMapWriter(
        run_directory / HEAT_MAP_DIRECTORY_NAME, result.predictions, include_images, retained_paths
    )

    def write_block(model: Model, indices: IndexArray) -> int:
        block = predict_test_block(result, model, indices)
        panel_tiles = []
        for top_tiles in find_top_tiles(result, block, panel_indices) if include_images else ():
            index = top_tiles.prediction_index
            section.top_instances[index] = format_top_instances(result, top_tiles)
            if index in panel_indices:
                retained_paths[index] = top_tiles.instances.paths[0]
                panel_tiles.append(top_tiles)
        writer.add_instances(model, block.instances, np.repeat(indices, block.batch.sizes))
        for top_tiles in panel_tiles:
            index = top_tiles.prediction_index
            heatmap = writer.retained_maps.pop(index, None)
            section.panels[index] = build_bag_panel(result, top_tiles, heatmap, len(panel_indices))
        return len(indices)

    completed_count = 0
    with limit_threads(1), open_thread_pool(context.thread_count) as pool:
        for row_count in pool.map(lambda block: write_block(*block), iter_test_blocks(result)):
            completed_count += row_count
            context.progress("Drawing heat maps", completed_count, len(result.predictions))
    section.heatmap_files = {
        index: [f"{HEAT_MAP_DIRECTORY_NAME}/{name}" for name in names]
        for index, names in writer.file_names.items()
    }
    return section, writer.write_table()
