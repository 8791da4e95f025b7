"""Rules for operators that resample each channel's feature map by itself: pooling, upsampling and padding."""

import numpy as np

from ..labels import channel_dims
from .elementwise import resized
from .rule import Operation, operators


@operators(
    "*avg_pool?d *max_pool?d *max_pool?d_with_indices max_unpool?d *upsample_* reflection_pad?d replication_pad?d"
)
def resample(operation: Operation) -> list[np.ndarray]:
    source = operation.inputs[0]
    return [resized(operation, source, operation.step.shapes[0]).labels] if source else []


@operators("torchvision::roi_align torchvision::roi_pool")
def sample_at_coordinates(operation: Operation) -> list[np.ndarray]:
    if coordinates := operation.inputs[1]:
        operation.lock("reads its channels as coordinates", [coordinates])
    return resample(operation)


@operators("grid_sampler_?d cudnn_grid_sampler")
def sample_by_head(operation: Operation) -> list[np.ndarray]:
    """Deformable attention stacks its heads along the batch. Each goes with its own values and coordinates."""
    source, grid = operation.inputs
    if not source or not grid or 0 not in channel_dims(source.labels) & channel_dims(grid.labels):
        return sample_at_coordinates(operation)
    values, places = (operation.couplings.merge(x.labels, range(1, x.labels.ndim)) for x in (source, grid))
    operation.couplings.join(values, places)
    return [values]
