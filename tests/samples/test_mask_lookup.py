from pathlib import Path

import pytest

from featboost.samples.mask_lookup import find_masks_beside


@pytest.mark.parametrize(
    ("image_name", "mask_names", "expected"),
    [
        ("case_1.nii", ["case_mask_1.nii", "case_mask_2.nii"], ["case_mask_1.nii"]),
        ("case_3.nii", ["case_mask_1.nii", "case_mask_2.nii"], []),
        ("case_0000.nii", ["case_seg.nii"], ["case_seg.nii"]),
        ("case_t1.nii", ["case_seg_1.nii", "case_seg_2.nii"], ["case_seg_1.nii", "case_seg_2.nii"]),
        ("volume-7.nii", ["segmentation-7.nii", "segmentation-8.nii"], ["segmentation-7.nii"]),
        ("scan_1.png", ["scan_mask.png", "scan_mask_1.png"], ["scan_mask_1.png"]),
        ("scan.png", ["scan_mask.png", "scan_mask_1.png"], ["scan_mask.png", "scan_mask_1.png"]),
    ],
)
def test_numbered_mask_belongs_to_image_of_same_number(tmp_path, image_name, mask_names, expected):
    for name in (image_name, *mask_names):
        (tmp_path / name).touch()
    masks = find_masks_beside(str(tmp_path / image_name), is_volume=image_name.endswith(".nii"))
    assert [Path(mask).name for mask in masks] == expected
