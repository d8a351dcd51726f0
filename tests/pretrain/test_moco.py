import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from featstore.encoders.device import pick_device
from featstore.pretrain.hyperparameters import (
    choose_hyperparameters,
    norm_groups,
    schedule_for,
    whole_batch,
)
from featstore.pretrain.moco import (
    Moco,
    MocoBatch,
    Queue,
    contrast,
    projection_widths,
    related_patches,
    spread,
)
from featstore.pretrain.network import Network, SplitBatchNorm
from featstore.pretrain.processes import ProcessGroup
from featstore.pretrain.sampling import NONE

CPU = pick_device("cpu")


def units(*shape):
    return functional.normalize(torch.randn(*shape), dim=-1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kinds", [1, 2])
def test_the_loss_is_the_cross_entropy_of_each_positive_against_the_usable_queue(kinds):
    queries, positives, queue = units(5, 4), units(5, kinds, 4), units(9, 4)
    usable = torch.rand(5, 9) < 0.6
    loss, hits = contrast(queries, positives, queue, usable, 0.2)
    for n, query in enumerate(queries):
        logits = torch.stack([torch.cat([p[None], queue[usable[n]]]) @ query for p in positives[n]])
        expected = functional.cross_entropy(logits / 0.2, torch.zeros(kinds, dtype=torch.long))
        assert loss[n].item() == pytest.approx(expected.item(), abs=1e-5)
        assert hits[n] == (logits.argmax(1) == 0).float().mean()


def test_an_empty_queue_gives_no_loss_and_a_finite_gradient():
    queries = units(2, 4).requires_grad_()
    loss, _ = contrast(queries, units(2, 1, 4), units(3, 4), torch.zeros(2, 3).bool(), 0.07)
    loss.sum().backward()
    assert not loss.any() and queries.grad.isfinite().all()


@given(st.integers(1, 12), st.lists(st.integers(1, 15), min_size=1, max_size=6))
def test_the_queue_wraps_and_holds_the_latest_keys(size, pushes):
    queue, pushed = Queue(size, 100, CPU.torch), 0
    for count in pushes:
        owners = torch.arange(pushed, pushed := pushed + count)
        queue.push(owners[:, None].float().expand(-1, 128), owners)
        filled = queue.owners != NONE
        assert sorted(queue.owners[filled].tolist()) == list(range(pushed))[-size:]
        assert (queue.keys[filled] == queue.owners[filled, None]).all()


@pytest.mark.parametrize(("method", "left"), [("neighbor", [2, 2]), ("mocov2", [1, 2, 1, 2])])
def test_old_keys_of_a_patch_and_its_positives_are_no_negatives_in_a_long_queue(method, left):
    queue = Queue(10, 3, CPU.torch)
    queue.push(units(6, 128), torch.tensor([0, 1, 2] * 2))
    neighbors = np.array([[1, NONE], [0, 2], [1, NONE]])
    usable = queue.negatives_of(torch.tensor(related_patches(np.array([0]), neighbors, method)))
    assert queue.owners[usable[0]].tolist() == left


@pytest.mark.parametrize("way", ["forward", "folded"])
def test_split_batch_norm_is_batch_norm_of_each_group_alone(way):
    norm, plain = SplitBatchNorm(3), nn.BatchNorm2d(3)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    plain.load_state_dict(norm.state_dict())
    norm.group = 2
    x = torch.randn(16, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    ours = norm(x) if way == "forward" else norm.folded(x, 8)
    theirs, slope = torch.cat([plain(part) for part in x.split(2)]), torch.randn(x.shape)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [x, *norm.parameters()], slope),
        torch.autograd.grad(theirs, [x, *plain.parameters()], slope),
    )


class Small(Network):
    """Two layers in place of ResNet-50's fifty."""

    def __init__(self):
        nn.Module.__init__(self)
        self.dtype = torch.float32
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False), SplitBatchNorm(4), nn.Flatten()
        )
        self.head = nn.Linear(16, 128)


@pytest.mark.parametrize("preset", ["paper", None])
@pytest.mark.parametrize("method", ["neighbor", "mocov2", "mocov1"])
def test_a_step_is_moco_on_eight_machines_with_shuffled_keys(method, preset):
    recipe = choose_hyperparameters(method=method, preset=preset, queue_size=140, key_momentum=0.9)
    moco = Moco(Small(), schedule_for(recipe, 140), 224, ProcessGroup(CPU))
    moco.passes = [slice(0, 48), slice(48, 128)]
    old_keys = units(10, 128)
    moco.queue.push(old_keys, torch.arange(130, 140))
    for parameter in moco.key.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    learner, follower = copy.deepcopy(moco.query), copy.deepcopy(moco.key)
    first, second = 255 * torch.rand(2, 128, 3, 4, 4)
    numbers, order = torch.arange(128), torch.randperm(128)
    twins = [(n, (n + 64) % 128) if method == "neighbor" else (n,) for n in range(128)]
    batch = MocoBatch(
        numbers, torch.tensor(twins), order, first.__getitem__, second[order].__getitem__
    )
    measures = moco.step(batch, 0.1)

    for network in (learner, follower):
        network.split_norms(None)
    for slow, fast in zip(follower.parameters(), learner.parameters(), strict=True):
        slow.copy_(0.9 * slow + 0.1 * fast.detach())
    keys = torch.empty(128, 128)
    for machine in order.chunk(8):
        keys[machine] = follower(second[machine])
    keys = functional.normalize(keys)
    queries = functional.normalize(torch.cat([learner(part) for part in first.chunk(8)]))
    logits = []
    for query, own in zip(queries, twins, strict=True):
        others = [] if preset else [n for n in range(128) if n not in own]
        logits += [torch.cat([keys[[k, *others]], old_keys]) @ query for k in own]
    loss = (
        -(torch.stack(logits) / (0.07 if method == "mocov1" else 0.2)).log_softmax(1)[:, 0].mean()
    )
    loss.backward()
    if preset:
        torch.optim.SGD(learner.parameters(), 0.1, 0.9, weight_decay=1e-4).step()
    else:
        groups = [{"params": p, "weight_decay": 0.05 * (p.ndim > 1)} for p in learner.parameters()]
        torch.optim.AdamW(groups, 0.1).step()

    assert measures[0].item() == pytest.approx(loss.item(), rel=1e-4)
    close = {"atol": 1e-5 if preset else 2e-3, "rtol": 0}  # AdamW magnifies the smallest gradients
    torch.testing.assert_close(list(moco.query.parameters()), list(learner.parameters()), **close)
    for ours, theirs in zip(moco.query.parameters(), learner.parameters(), strict=True):
        assert (ours - theirs).abs().median() < 1e-6
    torch.testing.assert_close(list(moco.key.parameters()), list(follower.parameters()))
    assert all(p.grad is None and not p.requires_grad for p in moco.key.parameters())
    torch.testing.assert_close(moco.queue.keys[10:138], keys)


def test_spread_is_one_for_even_and_zero_for_equal_embeddings():
    assert spread(units(2000, 128)).item() == pytest.approx(1, abs=0.01)
    assert spread(units(1, 128).expand(8, -1)).item() == pytest.approx(0, abs=1e-6)


def test_the_paper_preset_has_the_published_numbers():
    recipe = choose_hyperparameters(preset="paper")
    v2 = schedule_for(recipe, 1280)
    assert (recipe.default_init, recipe.crop) == ("random", 224)
    assert (v2.batch, v2.steps, v2.queue_size) == (128, 1000, 65_536)
    assert (v2.key_momentum, v2.temperature) == (0.999, 0.2)
    assert [v2.rate(step) for step in (0, 500)] == pytest.approx([0.015, 0.0075])
    v1 = schedule_for(choose_hyperparameters(preset="paper", method="mocov1"), 1280)
    assert [v1.rate(step) for step in (599, 600, 800)] == pytest.approx([0.015, 0.0015, 0.00015])
    assert (projection_widths("mocov1"), projection_widths("neighbor")) == ([128], [2048, 128])
    assert norm_groups(128, 1) == norm_groups(128, 4) == 8


@given(st.integers(1, 600), st.integers(1, 24))
def test_any_batch_splits_evenly_into_groups_and_processes(size, processes):
    batch = whole_batch(size, processes)
    groups = norm_groups(batch, processes)
    assert size <= batch < max(size + 2 * processes, 5)
    assert groups > 1 and batch // groups > 1 and not batch % groups and not groups % processes
