"""Our optimisers beside torch's, and torch's in their place."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from cleanrl_utils import optim
from cleanrl_utils.errors import UserError

PAIRS = {
    "adam": (lambda p: optim.Adam(p, 0.1, betas=(0.5, 0.9)), lambda p: torch.optim.Adam(p, 0.1, (0.5, 0.9))),
    "radam": (lambda p: optim.RAdam(p, 0.1, betas=(0.5, 0.9)), lambda p: torch.optim.RAdam(p, 0.1, (0.5, 0.9))),
    "adamw": (
        lambda p: optim.AdamW(p, 0.2, betas=(0.5, 0.9), learning_rate=0.1),
        lambda p: torch.optim.AdamW(p, 0.1, (0.5, 0.9), weight_decay=0.2),
    ),
}
SCHEDULERS = {
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 12),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.1, 13),  # it changes the betas too
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda step: 0.8**step),
}


def trained(make, schedule, by_hand):
    weight = nn.Parameter(torch.tensor([3.0, -4.0]))
    frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    optimiser = make([weight, frozen, nn.Parameter(torch.ones(1))])
    scheduler = schedule(optimiser)
    for _ in range(12):
        loss = (weight * frozen).pow(4).sum()
        if by_hand:
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_([weight], 200)
            optimiser.step()
        else:
            optim.descend(optimiser, loss, 200)
        scheduler.step()
    return weight.tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("pair", PAIRS)
def test_ours_and_torchs_take_the_same_steps_either_way_under_a_scheduler(pair, scheduler):
    ours, theirs = PAIRS[pair]
    expected = pytest.approx(trained(theirs, SCHEDULERS[scheduler], by_hand=True), rel=1e-5)
    assert trained(ours, SCHEDULERS[scheduler], by_hand=False) == expected
    assert trained(ours, SCHEDULERS[scheduler], by_hand=True) == expected
    assert trained(theirs, SCHEDULERS[scheduler], by_hand=False) == expected


def test_an_agent_that_holds_its_optimiser_has_only_its_own_parameters_and_can_be_copied():
    agent = nn.Linear(1, 1, bias=False)
    agent.adam = optim.Adam(agent.parameters(), 0.5)
    assert list(agent.parameters()) == [agent.weight]
    twin = copy.deepcopy(agent)
    optim.descend(twin.adam, twin.weight.sum())
    assert (agent.weight - twin.weight).item() == pytest.approx(0.5, rel=1e-4)


def test_an_optimiser_of_another_network_is_named():
    with pytest.raises(UserError, match="a new network needs a new optimiser"):
        optim.descend(optim.Adam(nn.Linear(1, 1).parameters()), nn.Linear(1, 1).weight.sum())


def test_groups_are_refused_rather_than_ignored():
    with pytest.raises(UserError, match=r"for groups, use torch\.optim"):
        optim.Adam([{"params": nn.Linear(1, 1).parameters()}])
    with pytest.raises(UserError, match=r"for groups, use torch\.optim"):
        optim.Adam(nn.Linear(1, 1).parameters()).add_param_group({})
