"""Rules for operators that resample each channel's feature map by itself: pooling, upsampling and padding."""

import numpy as np

from .elementwise import resized
from .rule import Operation, operators


@operators(
    "*avg_pool?d *max_pool?d *max_pool?d_with_indices max_unpool?d *upsample_* reflection_pad?d replication_pad?d"
)
def resample(operation: Operation) -> list[np.ndarray]:
    source = operation.inputs[0]
    return [resized(operation, source, operation.step.shapes[0]).labels] if source else []


@operators("grid_sampler_?d cudnn_grid_sampler torchvision::roi_align torchvision::roi_pool")
def sample_at_coordinates(operation: Operation) -> list[np.ndarray]:
    if coordinates := operation.inputs[1]:
        operation.lock("reads its channels as coordinates", [coordinates])
    return resample(operation)
