"""Meshes, layouts and plans, with no ranks."""

import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
import shoal
import torch

LINE = shoal.Mesh((8,), ("dp",))
GRID = shoal.Mesh((2, 4), ("dp", "mp"))
CUBE = shoal.Mesh((2, 2, 2), ("dp", "mp", "cp"))


def strictly(op, shape, layout, **arguments):
    plan = shoal.infer(op, [(shape, layout)], policy="strict", **arguments)
    assert (plan.bytes_received, plan.collectives) == (0, ())
    return [each.tensor_map for each in plan.outputs]


def test_the_reference_cases():
    assert strictly("topk", (8, 16), GRID.layout("dp", None), k=2) == [(1, -1)] * 2
    assert strictly("topk", (8, 16), GRID.layout("mp", None), k=2, dim=None) == [(0, -1)] * 2
    pieces = strictly("split", (12, 16, 20), CUBE.layout("mp", None, "cp"), split_size=2, dim=1)
    assert pieces == [(1, -1, 0)] * 8
    assert strictly("layer_norm", (8, 64), LINE.layout("dp", None), normalized_shape=64) == [
        (0, -1)
    ]
    layout = GRID.layout("dp", "mp", None)
    assert strictly("layer_norm", (4, 8, 128), layout, normalized_shape=(128,)) == [(1, 0, -1)]


def test_refusals_name_their_cause():
    whole, both = GRID.layout(None, None), GRID.layout("dp", "mp")
    for cause, refused in [
        ("sharded.*mp", lambda: strictly("topk", (8, 16), both, k=2)),
        ("out of range", lambda: strictly("topk", (8, 16), whole, k=2, dim=5)),
        ("sharded.*dp", lambda: strictly("split", (8, 16), both, split_size_or_sections=2)),
        ("split_size", lambda: strictly("split", (8, 16), whole)),
        (
            "dimension 1.*sharded",
            lambda: strictly("layer_norm", (8, 64), both, normalized_shape=[64]),
        ),
        ("more", lambda: strictly("layer_norm", (8, 64), both, normalized_shape=(128, 64, 56))),
        ("missing", lambda: strictly("topk", (8, 16), None, k=2)),
        ("dimensions", lambda: strictly("topk", (8,), whole, k=2)),
        ("integers", lambda: strictly("topk", (8, 1.5), whole, k=2)),
        ("k must be", lambda: strictly("topk", (8, 16), whole, k=object())),
        ("too large", lambda: strictly("topk", (8, 16), whole, k=1 << 70)),
        ("nonsense", lambda: strictly("nonsense", (8, 16), whole)),
        ("pair", lambda: shoal.infer("neg", [whole])),
        ("float7", lambda: shoal.infer("neg", [((8, 16), whole)], dtype="float7")),
        ("lenient", lambda: shoal.infer("neg", [((8, 16), whole)], policy="lenient")),
        ("lenient", lambda: shoal.policy("lenient").__enter__()),
        ("tp", lambda: GRID.layout("tp")),
        ("dp", lambda: GRID.layout("dp", "dp")),
        ("a name", lambda: GRID.layout(0)),
        ("out of range", lambda: GRID.layout("dp", cuts={1: [2]})),
        ("name", lambda: shoal.Mesh((2, 2), ("dp",))),
    ]:
        with pytest.raises(shoal.LayoutError, match=cause) as caught:
            refused()
        assert isinstance(caught.value, ValueError)


def test_a_plan_counts_bytes_in_the_given_type():
    inputs = [((8, 1000), GRID.layout(None, "mp"))]
    plan = shoal.infer("topk", inputs, k=5)
    assert (plan.collectives, plan.shapes) == (("all_gather",), ((8, 5), (8, 5)))
    assert plan.bytes_received == 3 * 8 * 5 * (4 + 8)
    for dtype in ("float16", torch.bfloat16, np.float16, np.dtype("int16")):
        half = shoal.infer(torch.topk, inputs, k=np.int64(5), dtype=dtype)
        assert half.bytes_received == 3 * 8 * 5 * (2 + 8)


def test_a_policy_lasts_for_its_block():
    inputs = [((8, 16), GRID.layout(None, "mp"))]
    with pytest.raises(shoal.LayoutError), shoal.policy("strict"):
        with shoal.policy("merge"):
            shoal.infer("softmax", inputs, dim=1)
        shoal.infer("softmax", inputs, dim=1)
    assert shoal.infer("sort", inputs, dim=1).bytes_received > 0


def test_layouts_are_values_with_a_text_form():
    layout = CUBE.layout(("cp", "dp"), None, partial="mp", op="max", segments={0: (4, 8)})
    assert str(layout) == "cp+dp segments(4 8), -; max(mp)"
    assert (layout.tensor_map, layout.partial) == (((0, 2), -1), ("mp",))
    twins = [eval(repr(layout), vars(shoal) | {"Mesh": shoal.Mesh, "Layout": shoal.Layout})]
    assert {layout, *twins, pickle.loads(pickle.dumps(layout))} == {layout}
    assert b"_layouts" not in pickle.dumps(layout)
    assert layout not in (CUBE.layout(("cp", "dp"), None), None)
    assert [GRID.layout("mp").local_shape([10], rank)[0] for rank in range(4)] == [3, 3, 3, 1]


def test_layouts_and_plans_draw_themselves():
    layout = shoal.Mesh((2,), ("tp",), (41, 57)).layout(None, "tp")
    plan = shoal.infer("softmax", [((4, 6), layout)], dim=1)
    pictures = [ElementTree.fromstring(each._repr_svg_()) for each in (layout, plan)]
    assert all(each.tag.endswith("svg") for each in pictures)
    for text in [layout.draw(), layout.draw((4, 6)), *(" ".join(x.itertext()) for x in pictures)]:
        assert "41" in text and "57" in text
