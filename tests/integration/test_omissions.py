"""Models and optimizers that a script has left out of the state."""

import contextlib
import gc
import weakref

import pytest

import meshkit

from harness import heavy

torch = pytest.importorskip("torch")

from meshkit.compat.torch import DistributedDataParallel  # noqa: E402


class Trainer:
    def __init__(self, optimizer):
        self.optimizers = [optimizer]

    def state_dict(self):
        return self.optimizers[0].state_dict()

    def load_state_dict(self, saved):
        self.optimizers[0].load_state_dict(saved)


def train(rank, make_optimizer, state_of, remakes=False):
    net = torch.nn.Linear(2, 1)
    optimizer = make_optimizer(net.parameters(), lr=0.1)
    for step in meshkit.steps({"net": net, **state_of(optimizer)}, total=3):
        with step:
            net(torch.ones(2)).backward()
        if step.committed:
            (make_optimizer(net.parameters(), lr=0.1) if remakes else optimizer).step()
    optimizer.step()
    return step.number


def test_an_optimizer_that_remembers_must_be_in_the_state(lab):
    def work(rank):
        assert train(rank, torch.optim.Adam, lambda optimizer: {"optimizer": optimizer}) == 2
        assert train(rank, torch.optim.Adam, lambda optimizer: {"trainer": Trainer(optimizer)}) == 2
        assert train(rank, torch.optim.Adam, lambda optimizer: {}, remakes=True) == 2
        assert train(rank, torch.optim.SGD, lambda optimizer: {}) == 2
        train(rank, torch.optim.Adam, lambda optimizer: {})

    for rank in lab.ranks(work, 2):
        assert "this Adam updates parameters of the state" in str(rank.error(meshkit.ConfigError))


def test_a_wrapped_model_must_be_in_the_state_even_if_it_is_frozen(lab):
    def teach(teacher, state):
        for step in meshkit.steps(state, total=1):
            with step, torch.no_grad():
                answers = meshkit.all_gather(teacher(torch.ones(2)).item())
        return answers

    def work(rank):
        torch.manual_seed(rank)
        held, left_out = (DistributedDataParallel(torch.nn.Linear(2, 1)) for _ in range(2))
        assert len(set(teach(held, {"teacher": held.module}))) == 1
        teach(left_out, {"teacher": held})

    for rank in lab.ranks(work, 2):
        assert "is not in the state" in str(rank.error(meshkit.ConfigError))


@pytest.mark.parametrize("ending", ["finishes", *heavy("breaks", "raises"), "raises under next()"])
def test_a_loop_that_has_ended_keeps_no_model_alive(lab, ending):
    def loop():
        net = torch.nn.Linear(2, 1)
        steps = meshkit.steps({"net": net}, total=2)
        with contextlib.suppress(ZeroDivisionError):
            for step in [next(steps)] if ending == "raises under next()" else steps:
                with step:
                    if ending.startswith("raises"):
                        raise ZeroDivisionError
                if ending == "breaks":
                    break
        return weakref.ref(net)

    def work(rank):
        net = loop()
        meshkit.shutdown()
        gc.collect()
        return net() is None

    assert lab.values(work, 2) == [True, True]
