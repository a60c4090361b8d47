"""Plans a forward or transposed Winograd convolution, and estimates whether it beats the direct one."""

import functools
import math
from dataclasses import replace

from dpprims.kernels.convolution import cpu_direct, winograd_filters, winograd_int16
from dpprims.kernels.convolution.channels_last import ImageShape, in_phases, with_features_adjacent
from dpprims.kernels.convolution.magnitudes import MAX_RATIO, MAX_SCALED_RATIO
from dpprims.kernels.convolution.padding import Padding
from dpprims.kernels.convolution.winograd import (
    F2,
    F4,
    IN_INTEGERS,
    SCHEME_FOR_TAPS,
    Scheme,
    Transform,
    features_last,
    validate_3x3,
    validate_features,
)
from dpprims.kernels.convolution.winograd_integer_kernel import Limits, convolve_integer_tiles
from dpprims.kernels.convolution.winograd_kernel import convolve_tiles
from dpprims.kernels.convolution.winograd_repair import RECORD_SIZE
from dpprims.kernels.elementwise.rows import STREAM_BYTES
from dpprims.kernels.language.micro_kernel import FLOAT32_FMA, INT16_PAIRS, MicroKernel, accelerated
from dpprims.kernels.language.tile import LINE, UNROLL, Tile
from dpprims.kernels.matmul import narrow
from dpprims.kernels.matmul.balance import balanced_tile
from dpprims.selector import (
    BEST,
    FAIR,
    FLOATS_ON_CPU,
    GOOD,
    ON_CPU,
    Constants,
    Device,
    DType,
    Params,
    Planner,
    Tensor,
    Variant,
    ceil_div,
    core_each,
    round_up,
)
from dpprims.selector.expression import SUM
from dpprims.selector.sizes import hint, per_shape, sym_max, sym_min, unguarded
from dpprims.selector.window import Convolution

MAX_DILATION = 8  # a dilation of d takes d * d launches
TUNABLES = {"block": (2, 4, 8, 16)}  # register tiles in a block

# Fractions of a core's cache. Weights up to the first stay in it, and leave the second for a block of tiles. Larger
# weights are streamed once for each block, so then a block takes the third.
RESIDENT_WEIGHTS, BLOCK_BESIDE_WEIGHTS, BLOCK_ALONE = 5 / 8, 1 / 4, 3 / 4
# The fewest register tiles in a block: with resident weights, with streamed ones, and with streamed ones that have at
# least `MANY_INPUTS` input features.
MIN_BLOCK_BESIDE_WEIGHTS, MIN_BLOCK_ALONE, MIN_BLOCK_OF_MANY_INPUTS, MANY_INPUTS = 2, 6, 11, 256
# With fewer tasks than this for each core, one task more or less is a noticeable imbalance.
FEW_TASKS = 8

# The cost model counts vector FMAs.
TRANSFORM_COST = 14  # to transform one point of one vector of features
SCALING_COST = 4  # more, to scale it to or from int16
INTEGER_TRANSFORM_COST = 9  # there are no magnitudes to measure, and an input vector holds twice the features
SEPARATE_ADD_COST = 1.2  # of vpmaddwd with its addition
PACKING_WORDS = 8  # times the cost of fetching them, as they are written and read in float32 first
PADDING_COST = 150_000  # for the launch that pads the direct convolution's input
# The cost of fetching a vector of weights. Constant ones come from memory, as the other layers have evicted them.
FETCH_CONSTANT, FETCH_CACHED, FETCH_UNCACHED, LAST_LEVEL_CACHE_BYTES = 20, 7, 14, 16 << 20
# For windows other than 3x3, Winograd must beat the direct convolution, whose cost is better known, by this factor.
MARGIN = 1.2


def _scheme_for(work: Convolution) -> Scheme:
    """The scheme for the longer side of the window. The shorter side is filled up with zero taps."""
    return SCHEME_FOR_TAPS[max(*work.weights.shape[3:], min(SCHEME_FOR_TAPS))]


def _cores(work: Convolution, device: Device) -> int:
    """Return the number of cores that this much work is worth waking."""
    return core_each(device, device.compute_units, work.result.size * work.weights.shape[2]).groups


def _register_tile(rows: int, work: Convolution, micro_kernel: MicroKernel, device: Device) -> Tile:
    groups, outputs = work.weights.shape[:2]
    tile = Tile.fitting(device, rows, outputs, micro_kernel)
    return balanced_tile(tile, rows, groups * ceil_div(outputs, tile.columns), _cores(work, device))


def _block_size(weights: Tensor, inputs: int, register_tile: Tile, device: Device) -> int:
    """Return the most register tiles that a block should have. `weights` are the transformed weights."""
    (groups, _, points, _, _), micro_kernel = weights.shape, register_tile.micro_kernel
    input_bytes = micro_kernel.a_type.nbytes(register_tile.padded_depth(inputs))
    product_bytes = micro_kernel.accumulator.nbytes(register_tile.columns)
    bytes_each = points * register_tile.rows * (input_bytes + product_bytes)
    if weights.nbytes // groups <= RESIDENT_WEIGHTS * device.cache_bytes:
        return max(int(BLOCK_BESIDE_WEIGHTS * device.cache_bytes) // bytes_each, MIN_BLOCK_BESIDE_WEIGHTS)
    min_block = MIN_BLOCK_ALONE if inputs < MANY_INPUTS else MIN_BLOCK_OF_MANY_INPUTS
    return max(int(BLOCK_ALONE * device.cache_bytes) // bytes_each, min_block)


@per_shape
def _block_count(register_tiles: int, block_size: int, panels: int, cores: int) -> int:
    blocks = ceil_div(register_tiles, block_size)
    is_unbalanced = blocks * panels < FEW_TASKS * cores and panels % cores
    return min(round_up(blocks, cores), register_tiles) if is_unbalanced else blocks


def _safe_words(work: Convolution, scheme: Scheme) -> int:
    """Return a number of words of input features whose sum stays in the exact range, whatever the data."""
    largest = math.prod(max(map(abs, each.dtype.limits)) for each in (work.x, work.weights))
    return (scheme.exact_range - 1) // (scheme.taps**2 * largest * INT16_PAIRS.depth_per_word) // UNROLL * UNROLL


def _scaling_scratch(workers: int, rows: int, points: int, features: int, planner: Planner) -> tuple[Tensor, Tensor]:
    """Return room for one tile's points as floats, and for scales. A spare line spreads the points' cache sets."""
    floats = planner.scratch((workers, points, features + LINE)).narrow(2, 0, features)
    return floats.with_constant_strides(2), planner.scratch((workers, sym_max(rows, 2), points)).with_constant_strides(
        2
    )


def _launch(
    work: Convolution, scheme: Scheme, micro_kernel: MicroKernel, max_ratio: int, planner: Planner, block: int
) -> None:
    """Plan one forward convolution with no stride or dilation, whose tensors are channels-last.

    A window that is more than `max_ratio` below its patch (see magnitudes.py) is summed directly.
    """
    device, (groups, _, inputs, _, _) = planner.device, work.weights.shape
    scheme, scaled = IN_INTEGERS[scheme] if work.is_integer else scheme, narrow.is_scaled(work, micro_kernel)
    tiles = scheme.tile_count(work.result.shape)
    register_tile = unguarded(_register_tile, tiles, work, micro_kernel, device)
    x, result = features_last(work.x), work.result.viewed(features_last)
    taps = None if work.is_integer else winograd_filters.outputs_last(work.weights, scheme, register_tile, planner)
    weights = winograd_filters.transformed(work.weights, taps, scheme, register_tile, planner)
    register_tiles, all_panels = ceil_div(tiles, register_tile.rows), groups * weights.shape[1]
    cores = sym_min(_cores(work, device), register_tiles * all_panels)
    blocks = _block_count(
        register_tiles, block or _block_size(weights, inputs, register_tile, device), all_panels, cores
    )
    rows = ceil_div(register_tiles, blocks) * register_tile.rows

    workers = sym_max(cores, 2)  # an axis of size 1 has stride 0, which would compile a separate kernel for one core

    def planes(columns: int, dtype: DType) -> Tensor:
        """Return scratch as (core, point, tile, column).

        Each point's plane has a spare cache line, so that the planes fall into different cache sets.
        """
        shape = workers, scheme.points, rows * columns + LINE
        return planner.scratch(shape, dtype).narrow(2, 0, rows * columns).split(2, (rows, columns))

    depth, features = ceil_div(inputs, micro_kernel.depth_per_word), round_up(inputs, winograd_int16.FEATURES)
    x_points = planes(
        features // 2 if micro_kernel.has_words else register_tile.padded_depth(inputs), micro_kernel.b_word
    )
    products = planes(register_tile.columns, work.accumulator_type)
    # For each tile: its partial sums of integers, or else its record of magnitudes.
    per_tile = scheme.tile_size**2 * register_tile.columns if work.is_integer else RECORD_SIZE
    scratch = x_points, products, planner.scratch((workers, sym_max(rows, 2), per_tile), DType.INT32)
    own_arguments: tuple[object, ...]
    if taps is None:
        may_exceed = winograd_filters.may_exceed(work.weights, x.dtype, scheme.exact_range, planner)
        own_arguments = Limits(may_exceed, _safe_words(work, scheme)), work.padding
    else:
        scaling = _scaling_scratch(workers, rows, scheme.points, features, planner) if scaled else ()
        own_arguments = taps.transpose((0, 3, 4, 2, 1)), scaling  # the taps as (group, tap y, tap x, input, output)
    from_memory = hint(x.nbytes + result.nbytes) > STREAM_BYTES  # only then does prefetching the images pay
    epilogue, operands = result.as_program(given=[SUM])
    constants = Constants(
        scheme=scheme,
        transform=Transform(
            scheme.inputs, winograd_int16.FEATURES if work.is_integer else device.lanes, work.is_integer
        ),
        scaled=scaled,
        max_ratio=max_ratio,
        register_tile=register_tile,
        one_row=replace(register_tile, rows=1, micro_kernel=FLOAT32_FMA),
        window_height=work.weights.shape[3],
        window_width=work.weights.shape[4],
        epilogue=epilogue,
        output_prefetch_stride=min(ceil_div(scheme.tile_size * register_tile.columns, depth), LINE)
        if from_memory
        else 0,
    )
    # While a block is multiplied, its register tiles share out the prefetching of the next point's weights.
    weights_prefetch_stride = sym_min(ceil_div(register_tile.columns * register_tile.rows, rows), 2 * LINE)
    planner.launch(
        convolve_integer_tiles if work.is_integer else convolve_tiles,
        core_each(device, sym_min(cores, blocks * all_panels), result.size * inputs),
        constants,
        x.with_constant_strides(2),
        weights.with_constant_strides(2),
        operands,
        groups,
        ImageShape(*result.shape[1:]),
        Padding.of(work.window_axes),
        blocks,
        weights_prefetch_stride,
        scratch,
        *own_arguments,
    )


def plan(scheme: Scheme | None, params: Params[Convolution], planner: Planner, block: int = 0) -> None:
    """Plan a launch for each undilated part of each phase. With no `scheme`, a part's window size chooses one."""

    def launch_parts(phase: Convolution) -> None:
        for part in replace(phase, x=with_features_adjacent(phase.x, planner, phase.is_integer)).undilated():
            chosen = scheme or _scheme_for(part)
            micro_kernel = unguarded(_micro_kernel, chosen, part, params.precision, planner.device)
            is_strict = micro_kernel.has_words and not params.work.transposed
            _launch(part, chosen, micro_kernel, MAX_SCALED_RATIO if is_strict else MAX_RATIO, planner, block)

    in_phases(params.work, planner, launch_parts)


def _micro_kernel(scheme: Scheme | None, work: Convolution, precision: DType, device: Device) -> MicroKernel:
    """Return the cheapest micro-kernel that `precision` permits. With no `scheme`, that of the direct convolution."""
    if scheme is None:
        return cpu_direct.micro_kernel_for(work, precision, device)
    if work.is_integer:
        return accelerated(INT16_PAIRS, device) or INT16_PAIRS
    pairs = narrow.int16_for_floats(device) if precision is DType.BFLOAT16 else None
    return min(FLOAT32_FMA, pairs, key=lambda each: _cost_with(each, scheme, work, device)) if pairs else FLOAT32_FMA


def _cost(scheme: Scheme | None, work: Convolution, precision: DType, device: Device) -> float:
    """Estimate the cost of one group, in vector FMAs. With no `scheme`, estimate the direct convolution."""
    return _cost_with(_micro_kernel(scheme, work, precision, device), scheme, work, device)


def _cost_with(micro_kernel: MicroKernel, scheme: Scheme | None, work: Convolution, device: Device) -> float:
    (groups, outputs, inputs, *window), (batch, _, _, height, width) = work.weights.shape, work.result.shape
    points = scheme.points if scheme else math.prod(window)
    rows = scheme.tile_count(work.result.shape) if scheme else batch * height * width
    register_tile = _register_tile(rows, work, micro_kernel, device)
    weight_vectors = (
        points
        * ceil_div(inputs, micro_kernel.depth_per_word)
        * round_up(outputs, register_tile.columns)
        // device.lanes
    )
    multiplying = (
        weight_vectors * round_up(rows, register_tile.rows) * (SEPARATE_ADD_COST if micro_kernel.adds_separately else 1)
    )
    weight_vectors = weight_vectors * micro_kernel.b_word.bits // 32
    feature_vectors = ceil_div(inputs, device.lanes) + ceil_div(outputs, device.lanes)
    transform_cost = (
        INTEGER_TRANSFORM_COST if work.is_integer else TRANSFORM_COST + SCALING_COST * micro_kernel.has_words
    )
    transforming = rows * points * transform_cost * feature_vectors if scheme else 0
    if work.weights.packed:
        fetching, packing = weight_vectors * FETCH_CONSTANT, 0
    else:
        is_cached = DType.FLOAT32.nbytes(weight_vectors * device.lanes) < LAST_LEVEL_CACHE_BYTES
        fetching = weight_vectors * (FETCH_CACHED if is_cached else FETCH_UNCACHED)
        packing = (PACKING_WORDS if micro_kernel.has_words else 2) * fetching if scheme else fetching
    tasks = groups * ceil_div(rows, register_tile.rows) * ceil_div(outputs, register_tile.columns)
    imbalance = round_up(tasks, device.compute_units) / tasks
    padding = 0 if scheme else PADDING_COST / groups
    # Fetching overlaps with multiplying, but not perfectly.
    return (math.hypot(multiplying, fetching) + transforming) * imbalance + packing + padding


def priority_3x3(scheme: Scheme, params: Params[Convolution], device: Device) -> int:
    """Rank the cheapest scheme first, and one that loses to the direct convolution just below cpu_direct (`FAIR`)."""
    cost = {each: _cost(each, params.work, params.precision, device) for each in (F4, F2, None)}
    return FAIR + 1 if cost[scheme] > cost[None] else BEST if cost[scheme] == min(cost.values()) else GOOD


def validate_other_windows(params: Params[Convolution], device: Device) -> str | None:
    if not validate_3x3(params, device):
        return "leaves a plain 3x3 window to the variants that are made for it"
    axes = [axis for phase in params.work.phases() for axis in phase.window_axes]
    if any(axis.size > max(SCHEME_FOR_TAPS) or axis.stride > 1 or axis.dilation > MAX_DILATION for axis in axes):
        return f"needs up to {max(SCHEME_FOR_TAPS)} taps a side, no stride, and a dilation of up to {MAX_DILATION}"
    return validate_features(params, device)


def priority_of_other_windows(params: Params[Convolution], device: Device) -> int:
    """Rank above cpu_direct (`FAIR`) only where Winograd is clearly cheaper, and otherwise just below it."""
    phases = [phase for phase in params.work.phases() if phase.weights.size]
    direct = sum(_cost(None, phase, params.precision, device) for phase in phases)
    winograd = sum(
        _cost(_scheme_for(part), part, params.precision, device) for phase in phases for part in phase.undilated()
    )
    return GOOD if MARGIN * winograd < direct and max(params.work.weights.shape[3:]) > 1 else FAIR + 1


def _variant_3x3(name: str, scheme: Scheme) -> Variant:
    priority = functools.partial(priority_3x3, scheme)
    return Variant(name, ON_CPU, functools.partial(plan, scheme), priority, validate_3x3, TUNABLES)


LARGE_TILES, SMALL_TILES = _variant_3x3("cpu_winograd_4x4", F4), _variant_3x3("cpu_winograd_2x2", F2)
OTHER_WINDOWS = Variant(
    "cpu_winograd",
    FLOATS_ON_CPU,
    functools.partial(plan, None),
    priority_of_other_windows,
    validate_other_windows,
    TUNABLES,
)
