"""Moving pixels between a tensor, in either memory layout, and a panel.

A panel is a small buffer that holds one vector of 16 channels for each pixel. Kernels that work on panels are written
once for NCHW and channels-last.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_backprop.core import paths
from torch_backprop.core.layout import layout_in, memory_format
from torch_backprop.kernels.cpu.runtime import allocation, simd
from torch_backprop.kernels.cpu.runtime.encoding import Scratch
from torch_backprop.kernels.cpu.runtime.launch import ceil_div, share
from torch_backprop.kernels.cpu.runtime.prefetch import enqueue
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, copy_transposed, device_function, inlined, load, store


class Images(NamedTuple):
    """Either `pixel_step` is 1 (planes) or `channel_step` is (channels-last)."""

    data: Any
    count: int  # type: ignore[assignment]
    channels: int
    pixels: int
    width: int
    image_step: int
    channel_step: int
    pixel_step: int


def _described(tensor: Tensor) -> Images | None:
    """Slices of the batch or of the channels, such as the gradients of `cat`, need no copy."""
    (count, channels, *space), pixels = tensor.shape, math.prod(tensor.shape[2:])
    image_step, channel_step, *steps = tensor.stride()
    moving = [(size, step) for size, step in zip(space, steps, strict=True) if size > 1]
    pixel_step, channel_step = moving[-1][1] if moving else 1, channel_step if channels > 1 else pixels
    evenly_spaced = all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(moving))
    if not (
        evenly_spaced and ((pixel_step, channel_step) == (1, pixels) or (channel_step == 1 and pixel_step >= channels))
    ):
        return None
    image_step = image_step if count > 1 else max(channels * channel_step, pixels * pixel_step)
    return Images(tensor, count, channels, pixels, [1, *space][-1], image_step, channel_step, pixel_step)


def images(tensor: Tensor) -> Images:
    """Describe a tensor of shape (N, C, *space), copying it if it has neither layout."""
    return _described(tensor) or images(allocation.conforming(tensor, layout_in(memory_format(tensor), tensor.shape)))


def fresh(shape: Sequence[int], form: torch.memory_format, dtype: torch.dtype = torch.float32) -> Images:
    return images(allocation.empty(layout_in(form, shape), dtype))


@device_function
def read_run(source: Images, image: int, channel: int, pixel: int, pixels: int, panel: Array, at: int) -> None:
    """Copy consecutive pixels, 16 channels from `channel` on, to `panel[at:]`. Missing channels are zero."""
    start = image * source.image_step + channel * source.channel_step + pixel * source.pixel_step
    channels = source.channels - channel
    if source.pixel_step == 1:
        for chunk in range(0, pixels, LANES):
            done = max(min(chunk, pixels - LANES), 0)  # the last overlaps the one before, to stay whole
            read, written = (channels, pixels - done), (pixels - done, LANES)
            copy_transposed(
                source.data, start + done, source.channel_step, read, written, panel, at + done * LANES, LANES
            )
    else:
        for done in range(pixels):
            simd.fetch_ahead(source.data, start + done * source.pixel_step + LANES)  # the next panel's
            store(panel, at + done * LANES, LANES, load(source.data, start + done * source.pixel_step, channels))


@device_function
def write_run(target: Images, image: int, channel: int, pixel: int, pixels: int, panel: Array, at: int) -> None:
    """The inverse of `read_run`."""
    start = image * target.image_step + channel * target.channel_step + pixel * target.pixel_step
    channels = target.channels - channel
    if target.pixel_step == 1:
        for chunk in range(0, pixels, LANES):
            done = max(min(chunk, pixels - LANES), 0)  # the last overlaps the one before, to stay whole
            read, written = (pixels - done, LANES), (channels, pixels - done)
            copy_transposed(
                panel, at + done * LANES, LANES, read, written, target.data, start + done, target.channel_step
            )
    else:
        for done in range(pixels):
            simd.fetch_ahead(target.data, start + done * target.pixel_step + LANES)
            store(target.data, start + done * target.pixel_step, channels, load(panel, at + done * LANES, LANES))


@inlined
def clear(panel: Array, pixels: int) -> None:
    for at in range(0, pixels * LANES, LANES):
        store(panel, at, LANES, 0.0)


class Patch(NamedTuple):
    """A rectangle of pixels, which may reach outside the image."""

    top: int
    left: int
    height: int
    width: int


def patch_scratch(pixels: int) -> Scratch:
    """A panel for a patch, followed by spare space of the same size."""
    return Scratch(2 * pixels * LANES)


def _patch_mover(move_run: Any, reading: bool) -> Any:
    @device_function
    def move_patch(batch: Images, image: int, channel: int, patch: Patch, panel: Array) -> None:
        """Copy the part of the patch that lies inside the image. The rest of the panel is left as it is."""
        top, bottom = max(patch.top, 0), min(patch.top + patch.height, batch.pixels // batch.width)
        left, right = max(patch.left, 0), min(patch.left + patch.width, batch.width)
        width, corner = right - left, ((top - patch.top) * patch.width + left - patch.left) * LANES
        if width == patch.width == batch.width:
            move_run(batch, image, channel, top * width, (bottom - top) * width, panel, corner)
        elif width == batch.width and width % LANES and batch.pixel_step == 1:
            # Short rows would leave each transposition partly empty, so they go as one run, by way of the spare space.
            spare = patch.height * patch.width * LANES
            if reading:
                move_run(batch, image, channel, top * width, (bottom - top) * width, panel, spare)
            for row in range(bottom - top):
                for column in range(width):
                    near, far = corner + (row * patch.width + column) * LANES, spare + (row * width + column) * LANES
                    store(panel, near if reading else far, LANES, load(panel, far if reading else near, LANES))
            if not reading:
                move_run(batch, image, channel, top * width, (bottom - top) * width, panel, spare)
        else:
            for row in range(top, bottom):
                move_run(
                    batch,
                    image,
                    channel,
                    row * batch.width + left,
                    width,
                    panel,
                    corner + (row - top) * patch.width * LANES,
                )

    return move_patch


read_patch, write_patch = _patch_mover(read_run, reading=True), _patch_mover(write_run, reading=False)


@device_function
def prefetch_patch(queue: Array, batch: Images, image: int, images: int, start: int, stop: int, patch: Patch) -> None:
    """Queue this patch of some images and channels."""
    top, bottom = max(patch.top, 0), min(patch.top + patch.height, batch.pixels // batch.width)
    left, right = max(patch.left, 0), min(patch.left + patch.width, batch.width)
    for each in range(image, image + images):
        corner = each * batch.image_step + start * batch.channel_step + (top * batch.width + left) * batch.pixel_step
        if batch.pixel_step > 1:
            enqueue(
                queue,
                batch.data,
                corner,
                (right - left) * batch.pixel_step,
                batch.width * batch.pixel_step,
                bottom - top,
            )
        else:
            enqueue(
                queue,
                batch.data,
                corner,
                (bottom - top - 1) * batch.width + right - left,
                batch.channel_step,
                stop - start,
            )


@inlined
def with_channels(batch: Images, channels: int) -> Images:
    return Images(
        batch.data,
        batch.count,
        channels,
        batch.pixels,
        batch.width,
        batch.image_step,
        batch.channel_step,
        batch.pixel_step,
    )


def filters_of(weight: Tensor) -> Images:
    """Contiguous filters as a batch, with an image for each input channel and a channel for each output."""
    outputs, inputs, taps = *weight.shape[:2], math.prod(weight.shape[2:])
    return Images(weight, inputs, outputs, taps, weight.shape[-1], taps, inputs * taps, 1)


# ---- For kernels that treat each channel alone, and take one whole image of 16 channels at a time


@inlined
def my_panels(x: Images, part: int, parts: int) -> tuple[int, int]:
    return share(x.count * ceil_div(x.channels, LANES), part, parts)


@inlined
def locate(x: Images, panel: int) -> tuple[int, int]:
    """A panel's image and first channel."""
    per_image = ceil_div(x.channels, LANES)
    return panel // per_image, panel % per_image * LANES


def suits_panels(tensor: Tensor) -> bool:
    """With only a few planes most lanes would be empty, and a panel larger than the input."""
    return tensor.shape[0] * tensor.shape[1] >= LANES // 2 or paths.forced()


def as_planes(*batches: Images) -> tuple[Images, ...]:
    """Planes are all alike, so in contiguous batches a vector may span images, and is full however few the channels."""
    if not all(each.data.is_contiguous() for each in batches):
        return batches
    return tuple(each._replace(count=1, channels=each.count * each.channels) for each in batches)


def panels_in(x: Images) -> int:
    return x.count * math.ceil(x.channels / LANES)


class Pixels(NamedTuple):
    """Channel c of pixel p is data[start + p * step + c], in a panel or in one channels-last image."""

    data: Any
    start: int
    step: int


@inlined
def pixels_of(x: Images, image: int) -> Pixels:
    return Pixels(x.data, image * x.image_step, x.pixel_step)
