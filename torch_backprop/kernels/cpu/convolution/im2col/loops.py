"""The loops of `plan.py`: unfold a block of columns, multiply, and write the result back."""

from typing import NamedTuple

from torch_backprop.kernels.cpu.convolution.im2col.unfolding import (
    Unfolded,
    fold,
    forget_runs,
    list_runs,
    prefetch_columns,
    put,
    unfold,
)
from torch_backprop.kernels.cpu.matmul.microkernel import PANEL, Matrix, Packed, copy_rows, multiply, pack
from torch_backprop.kernels.cpu.pointwise.producers import produce
from torch_backprop.kernels.cpu.runtime import simd
from torch_backprop.kernels.cpu.runtime.images import Images
from torch_backprop.kernels.cpu.runtime.launch import Kernel, ceil_div, share
from torch_backprop.kernels.cpu.runtime.prefetch import clear_queue
from torch_backprop.kernels.cpu.runtime.simd import LANES, Array, fill, inlined, store


class Split(NamedTuple):
    """A job is one group of the convolution, one slice of its channels, and one piece of the columns."""

    groups: int
    inputs: int  # in a group
    outputs: int
    slices: int
    pieces: int
    columns: int  # at a time
    channels: int  # inputs at a time
    padded: int
    unit: int  # pieces start at multiples of this many columns
    rows: int = 0  # outputs at a time, in the two gradients


@inlined
def _my_jobs(split: Split, part: int, parts: int) -> tuple[int, int]:
    return share(split.groups * split.slices * split.pieces, part, parts)


@inlined
def _job(split: Split, job: int, channels: int, columns: int) -> tuple[int, int, int, int, int]:
    """Its group, and its share of these channels and of these columns."""
    top, bottom = share(channels, job // split.pieces % split.slices, split.slices)
    left, right = share(ceil_div(columns, split.unit), job % split.pieces, split.pieces)
    return job // (split.pieces * split.slices), top, bottom, left * split.unit, min(right * split.unit, columns)


@inlined
def _next_block(split: Split, first: int, right: int) -> tuple[int, int]:
    return first + split.columns, min(first + 2 * split.columns, right)


@inlined
def _as_matrix(matrix: Unfolded) -> Matrix:
    return Matrix(matrix.data, 0, matrix.row_step, 1)


@inlined
def _multiply_into(
    a: Matrix, b: Packed, y: Images, channel: int, first: int, sizes: tuple[int, int, int], adding: bool, queue: Array
) -> None:
    """Straight into the planes, where each image's columns are whole panels."""
    (rows, depth, columns), done = sizes, 0
    while done < columns:
        image, pixel = divmod(first + done, y.pixels)
        target = Matrix(y.data, image * y.image_step + channel * y.channel_step + pixel, y.channel_step, 1)
        width = min(columns - done, y.pixels - pixel)
        multiply(
            a,
            Packed(b.data, b.start + done // PANEL * b.panel_step, b.panel_step),
            target,
            rows,
            depth,
            width,
            adding,
            queue,
        )
        done += width


@Kernel
def convolve(
    part: int,
    parts: int,
    x: Images,
    weight: Array,
    bias: Array,
    y: Images,
    split: Split,
    fields: Unfolded,
    out: Unfolded,
    queue: Array,
) -> None:
    depth, total = split.inputs * fields.taps, y.count * y.pixels
    forget_runs(fields), forget_runs(out)
    direct = y.pixels % PANEL == 0 and not len(bias)
    for job in range(*_my_jobs(split, part, parts)):
        group, top, bottom, left, right = _job(split, job, split.outputs, total)
        top, rows = group * split.outputs + top, bottom - top
        for first in range(left, right, split.columns):
            columns = min(split.columns, right - first)
            if list_runs(fields, x, first, columns) and (split.padded or columns % LANES):
                fill(fields.data, 0.0)
            clear_queue(queue)
            prefetch_columns(queue, out, y, top, rows, first, first + columns)
            prefetch_columns(queue, fields, x, group * split.inputs, split.inputs, *_next_block(split, first, right))
            for channel in range(0, split.inputs, split.channels):
                channels = min(split.channels, split.inputs - channel)
                unfold(x, group * split.inputs + channel, channels, fields)
                filters = Matrix(weight, top * depth + channel * fields.taps, depth, 1)
                packed = Packed(fields.data, 0, fields.panel_step)
                sizes = rows, channels * fields.taps, columns
                if direct:
                    _multiply_into(filters, packed, y, top, first, sizes, channel > 0, queue)
                else:
                    multiply(filters, packed, _as_matrix(out), *sizes, channel > 0, queue)
            if not direct:
                list_runs(out, y, first, columns)
                put(out, y, top, rows, bias)


@Kernel
def scatter(
    part: int,
    parts: int,
    dy: Images,
    weight: Array,
    bias: Array,
    dx: Images,
    split: Split,
    overlapping: int,
    gradients: Unfolded,
    filters: Matrix,
    fields: Unfolded,
    queue: Array,
) -> None:
    """The pieces are whole images, so no two jobs add to one pixel."""
    depth = split.inputs * fields.taps
    forget_runs(fields), forget_runs(gradients)
    for job in range(*_my_jobs(split, part, parts)):
        group, top, bottom, left, right = _job(split, job, split.inputs, dy.count * dy.pixels)
        offset, image = group * split.inputs, left // dy.pixels
        for first in range(left, right, split.columns):
            columns = min(split.columns, right - first)
            while overlapping and image * dy.pixels < first + columns:
                for channel in range(offset + top, offset + bottom):
                    start = image * dx.image_step + channel * dx.pixels
                    shift = bias[channel] if len(bias) else simd.ZERO
                    for pixel in range(0, dx.pixels, LANES):
                        store(dx.data, start + pixel, dx.pixels - pixel, shift)
                image += 1
            if list_runs(gradients, dy, first, columns) and columns % LANES:
                fill(gradients.data, 0.0)
            clear_queue(queue)
            prefetch_columns(
                queue, gradients, dy, group * split.outputs, split.outputs, *_next_block(split, first, right)
            )
            prefetch_columns(queue, fields, dx, offset + top, bottom - top, *_next_block(split, first, right))
            unfold(dy, group * split.outputs, split.outputs, gradients)
            list_runs(fields, dx, first, columns)
            for channel in range(top, bottom, split.channels):
                channels = min(split.channels, bottom - channel)
                direct = dx.pixels % PANEL == 0 and not (overlapping or len(bias))
                for output in range(0, split.outputs, split.rows):
                    outputs, start = min(split.rows, split.outputs - output), (group * split.outputs + output) * depth
                    source = Matrix(weight, start + channel * fields.taps, depth, 1)
                    copy_rows(source, filters, outputs, channels * fields.taps, 1.0)
                    transposed = Matrix(filters.data, 0, 1, filters.row_step)
                    packed = Packed(gradients.data, output * PANEL, gradients.panel_step)
                    sizes = channels * fields.taps, outputs, columns
                    if direct:
                        _multiply_into(transposed, packed, dx, offset + channel, first, sizes, output > 0, queue)
                    else:
                        multiply(transposed, packed, _as_matrix(fields), *sizes, output > 0, queue)
                if overlapping:
                    fold(fields, dx, offset + channel, channels)
                elif not direct:
                    put(fields, dx, offset + channel, channels, bias)


@inlined
def _produce(producer: Array, x: Images, channel: int, channels: int, first: int, columns: int, to: Unfolded) -> None:
    """`unfold`, for one tap that reads every pixel."""
    done = 0
    while done < columns:
        image, pixel = divmod(first + done, x.pixels)
        start, count = image * x.image_step + channel * x.pixels + pixel, min(columns - done, x.pixels - pixel)
        produce(producer, start, count, channels, x.pixels, to.data, done, to.row_step)
        done += count


@Kernel
def correlate(
    part: int,
    parts: int,
    x: Images,
    dy: Images,
    dweight: Array,
    split: Split,
    fields: Unfolded,
    gradients: Unfolded,
    buffer: Array,
    sums: Matrix,
    queue: Array,
    producer: Array,
) -> None:
    """`dweight` has a gradient for each piece, and is added to directly if `sums` is empty.

    With a producer, x only says where to prefetch.
    """
    depth = split.inputs * fields.taps
    direct = len(sums.data) == 0
    forget_runs(fields), forget_runs(gradients)
    for job in range(*_my_jobs(split, part, parts)):
        group, top, bottom, left, right = _job(
            split, job, (split.inputs - 1) // split.channels + 1, dy.count * dy.pixels
        )
        for channel in range(top * split.channels, min(bottom * split.channels, split.inputs), split.channels):
            channels = min(split.channels, split.inputs - channel)
            start = (job % split.pieces * split.groups + group) * split.outputs * depth + channel * fields.taps
            for first in range(left, right, split.columns):
                columns = min(split.columns, right - first)
                if list_runs(fields, x, first, columns) and split.padded:
                    fill(fields.data, 0.0)
                if len(producer):
                    _produce(producer, x, group * split.inputs + channel, channels, first, columns, fields)
                else:
                    unfold(x, group * split.inputs + channel, channels, fields)
                packed = pack(Matrix(fields.data, 0, 1, fields.row_step), columns, channels * fields.taps, buffer)
                list_runs(gradients, dy, first, columns)
                for output in range(0, split.outputs, split.rows):
                    rows, row = min(split.rows, split.outputs - output), group * split.outputs + output
                    if rows < split.outputs or right - left > split.columns or channel == top * split.channels:
                        unfold(dy, row, rows, gradients)
                    clear_queue(queue)
                    if output + rows < split.outputs:
                        after = min(split.rows, split.outputs - output - rows)
                        prefetch_columns(queue, gradients, dy, row + rows, after, first, first + columns)
                    else:
                        later, last = _next_block(split, first, right)
                        prefetch_columns(queue, gradients, dy, group * split.outputs, split.rows, later, last)
                        prefetch_columns(queue, fields, x, group * split.inputs + channel, channels, later, last)
                    target = Matrix(sums.data, output * sums.row_step, sums.row_step, 1)
                    if direct:
                        target = Matrix(dweight, start + output * depth, depth, 1)
                    multiply(
                        _as_matrix(gradients),
                        packed,
                        target,
                        rows,
                        columns,
                        channels * fields.taps,
                        first > left,
                        queue,
                    )
            if not direct:
                copy_rows(sums, Matrix(dweight, start, depth, 1), split.outputs, channels * fields.taps, 1.0)
