"""Modules' attributes that a loop changes reach a newcomer, and those of the rank itself stay."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import meshkit
from meshkit.elastic.module_attributes import ModuleAttributes

SHARED = torch.ones(2)


class Net(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.rank, self.temperature, self.history, self.mask = rank, 1.0, [], SHARED
        self.dropout, self.recurrent = torch.nn.Dropout(0.1), torch.nn.GRU(2, 2)
        self.register_buffer("calls", torch.zeros(()), persistent=False)


def handed_on(donor, receiver):
    receiver.apply(meshkit.all_gather(donor.changes())[0])


def test_what_the_loop_has_changed_travels_from_newcomer_to_newcomer():
    nets = [Net(rank) for rank in range(3)]
    first, second, third = (ModuleAttributes({"net": net}) for net in nets)
    net, calls, history = nets[0], nets[2].calls, nets[2].history
    net.temperature, net.dropout.p, net.mask, net.cache = 0.5, 0.3, torch.zeros(2), (3, torch.arange(3))
    net.calls += 2
    net.history.append(4)
    net.recurrent.weight_hh_l0.detach().add_(1)
    handed_on(first, second), handed_on(second, third)
    last = nets[2]
    assert (last.rank, last.temperature, last.dropout.p, history, calls.item()) == (2, 0.5, 0.3, [4], 2)
    assert last.mask.tolist() == [0, 0] and SHARED.tolist() == [1, 1]
    assert last.cache[1].tolist() == [0, 1, 2]
    assert last.recurrent._flat_weights[1] is last.recurrent.weight_hh_l0


def test_the_length_of_a_cache_stays_behind_with_a_cache_that_cannot_travel():
    net = Net(0)
    attributes = ModuleAttributes({"net": net})
    net.cached_length, net.cache, net.dropout.p = 3, object(), 0.2
    assert attributes.changes() == {"['net'].dropout": {"p": (0.2, False)}}


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, lambda sampler: DataLoader(range(4), sampler=sampler)])
def test_a_distributed_sampler_in_the_state_is_refused(wrap):
    with pytest.raises(meshkit.ConfigError, match=r"Use meshkit\.compat\.torch\.StepLoader"):
        meshkit.steps({"data": wrap(DistributedSampler(range(4), 2, 0))})
