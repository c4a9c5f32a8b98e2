"""Properties of the pure planning functions, checked element by element."""

import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sharded_ckpt.planning.boxes import Box, flat_range_boxes, row_major_strides, span, split, tiles, whole
from sharded_ckpt.planning.reads import overlaps, plan_streams
from sharded_ckpt.planning.writes import COMMON_HOLDINGS, Holding, Inventory, Node, Planner, chosen

shapes = st.lists(st.integers(0, 7), max_size=4).map(tuple)


def cuts(draw, length):
    return list(itertools.pairwise([0, *sorted(draw(st.lists(st.integers(0, length), max_size=4))), length]))


@st.composite
def splits(draw, shape):
    """Each rank's boxes: a grid with uneven and empty cells, or ranges of the flattened tensor."""
    if draw(st.booleans()):
        return [flat_range_boxes(shape, start, stop) for start, stop in cuts(draw, math.prod(shape))]
    cells = itertools.product(*(cuts(draw, length) for length in shape))
    boxes = (Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in cells)
    return [[box] if box.volume else [] for box in boxes]


@st.composite
def two_splits(draw):
    shape = draw(shapes)
    return shape, draw(splits(shape)), draw(splits(shape))


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


@settings(max_examples=400)
@given(two_splits())
def test_the_plan_fills_each_wanted_element_exactly_once(case):
    shape, saved, live = case
    tensor, stored = numbered(shape), [box for boxes in saved for box in boxes]
    for wanted in (box for boxes in live for box in boxes):
        filled, writes = np.full(wanted.size, -1), np.zeros(wanted.size, int)
        for piece, source, target in overlaps(stored, wanted):
            filled[target.slices()] = np.asarray(tensor[stored[piece].slices()])[source.slices()]
            writes[target.slices()] += 1
        assert (writes == 1).all()
        assert (filled == tensor[wanted.slices()]).all()


@settings(max_examples=400)
@given(two_splits(), st.randoms())
def test_a_gap_or_an_overlap_is_never_taken_for_a_tiling(case, random):
    shape, first, second = case
    boxes = [box for each in first for box in each]
    assert tiles(boxes, whole(shape))
    others = [box for each in second for box in each]
    mixed = random.sample(boxes, max(0, len(boxes) - 1)) + random.sample(others, min(len(others), random.randint(0, 2)))
    counts = np.zeros(shape, int)
    for box in mixed:
        counts[box.slices()] += 1
    assert tiles(mixed, whole(shape)) == (counts == 1).all()


@given(shapes, st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    boxes = flat_range_boxes(shape, start, stop)
    assert len(boxes) <= max(1, 2 * len(shape) - 1)
    assert [n for box in boxes for n in np.ravel(numbered(shape)[box.slices()])] == list(range(start, stop))


@given(shapes.filter(math.prod), st.integers(1, 50), st.data())
def test_splitting_respects_the_limit_for_any_strides(shape, limit, data):
    strides = data.draw(st.just(row_major_strides(shape)) | st.tuples(*(st.integers(0, 60) for _ in shape)))
    parts = list(split(whole(shape), strides, limit))
    assert tiles(parts, whole(shape))
    assert all(max(part.volume, span(part.size, strides)) <= limit for part in parts)


@given(shapes.flatmap(lambda shape: st.tuples(st.just(shape), splits(shape))), st.integers(1, 3))
def test_a_save_gives_each_box_one_writer_that_holds_it(case, replicas):
    shape, held = case
    held = held * replicas
    inventories = [
        Inventory(
            ["all"],
            [*COMMON_HOLDINGS, Holding(tuple(boxes), None)],
            np.array([2 if boxes else 0], np.int32),
        )
        for boxes in held
    ]
    plan = Planner(inventories, {"all": [Node(("w",), "tensor", "float32", shape)]}, {}).plan(
        [[]] * len(held), range(len(held))
    )
    ((version,),) = plan.layouts
    assert tiles([Box(offset, size) for _, offset, size in version.boxes], whole(shape))
    assert all(Box(offset, size) in held[writer] for writer, offset, size in version.boxes)
    assert {rank for rank, writes in enumerate(plan.writes) if chosen(writes)} == {
        writer for writer, _, _ in version.boxes
    }


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.booleans()), min_size=3, max_size=9))
def test_streams_reach_every_client_once_in_one_order(asked):
    servers = {"a": 0, "b": 0, "c": 2}
    planned = plan_streams(asked, servers)
    places = [{stream.number: stream for stream in streams} for streams in planned]
    for rank, streams in enumerate(planned):
        assert list(places[rank]) == sorted(stream.number for stream in streams)
        assert sorted(name for stream in streams for name in stream.files) == sorted(asked[rank])
        for stream in streams:
            if stream.parent is None:
                assert all(servers[name] == rank for name in stream.files)
                continue
            above = places[stream.parent][stream.number]
            assert rank in above.children and stream.parent_knows == above.knows_children
            assert not stream.parent_knows or all(
                asked[rank][name] == asked[stream.parent][name] for name in stream.files
            )
