"""`TokenSwitchShoal` lays out its results as PyTorch's `TokenSwitchNCCL` does."""

import pytest
import shoal
import torch
import torch.distributed as dist
from experts import Layer
from ranks import on_ranks
from torch.testing import assert_close

base = pytest.importorskip("torch.distributed._token_switch")
ROOM = 40


def layer_with_gaps():
    layer = Layer.random([6, 0, 5], experts=7)
    layer.ids[0][1], layer.ids[0][2, 0] = -1, -1
    layer.masks = [each >= 0 for each in layer.ids]
    return layer


@on_ranks(1, 3)
def test_the_flat_layout_has_a_row_for_each_token_and_rank():
    layer, rank = layer_with_gaps(), dist.get_rank()
    x, ids, weights = layer.xs[rank].requires_grad_(), layer.ids[rank], layer.weights[rank]
    own = layer.experts_on(rank)
    switch = shoal.moe.TokenSwitchShoal(dist.group.WORLD, 7, 6, ROOM, 20)
    assert isinstance(switch, base.TokenSwitch)
    counts = torch.zeros(len(own), dtype=torch.int32)
    routing = switch.create_routing(ids, counts)
    assert counts.tolist() == [int((torch.cat(layer.ids) == each).sum()) for each in own]

    rows, row_weights, row_ids = switch.dispatch(routing, x, weights, ROOM)
    tokens = sorted({(source, token) for _, source, token, _ in layer.rows_on(rank)})
    for row, (source, token) in enumerate(tokens):
        chosen = layer.ids[source][token]
        is_own = torch.isin(chosen, torch.tensor(own))
        assert torch.equal(rows[row], layer.xs[source][token])
        assert torch.equal(row_ids[row], (chosen - own[0]).where(is_own, -1))
        assert torch.equal(row_weights[row], layer.weights[source][token] * is_own)
    assert len(rows) == ROOM and not rows[len(tokens) :].any()

    total = (weights * layer.masks[rank]).sum(1, keepdim=True)
    answers = rows * row_weights.sum(1, keepdim=True)
    assert_close(switch.combine(routing, answers, out=torch.empty_like(x)), x * total)
    y = switch.combine(routing, answers[: len(tokens)])
    y.backward(x.detach() + 1)
    assert_close(x.grad, (x + 1) * total)


@on_ranks(3)
def test_both_layouts_return_the_gradients_of_weights():
    layer, rank = layer_with_gaps(), dist.get_rank()
    x, weights = layer.xs[rank], layer.weights[rank]
    switch = shoal.moe.TokenSwitchShoal(None, 7)
    for layout in ("flat", "expert_major"):
        routing = switch.create_routing(layer.ids[rank], layout=layout)
        out = switch._alloc_dispatch_outputs(routing, x, weights, ROOM, 5, 3)
        rows, row_weights, row_ids = switch.dispatch(routing, x, weights, out=out)
        back = switch._dispatch_backward(routing, rows, row_weights + 1, summed := x.clone())
        assert torch.equal(back, (weights + 1) * layer.masks[rank])
    expected = [layer.weights[source][token, k] for _, source, token, k in layer.rows_on(rank)]
    assert row_ids is None and row_weights[: len(expected)].tolist() == expected
    assert torch.equal(rows[: len(expected)], layer.dispatched(rank))
    assert_close(summed, x * layer.masks[rank].sum(1, keepdim=True))


@on_ranks(2)
def test_a_bad_id_or_too_little_room_is_an_error_on_every_rank():
    switch, ids = shoal.moe.TokenSwitchShoal(None, 4), torch.zeros(3, 1, dtype=torch.int64)
    with pytest.raises(dist.DistBackendError, match="chose expert 4"):
        switch.create_routing(ids + 4 * dist.get_rank())
    with pytest.raises(dist.DistBackendError, match="rank 0.*needs 6 x 2"):
        switch.dispatch(switch.create_routing(ids), torch.ones(3, 2), torch.ones(3, 1), 5)
