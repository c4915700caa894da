"""hvd.elastic, with a script in Horovod's own style."""

import os
import signal
import time

import numpy as np
import pytest

from harness import free_port

SAMPLES, BATCH, EPOCHS = 48, 12, 3


def horovod_script(flags, dies_at=None, waits_at=None):
    import torch

    import meshkit
    import meshkit.compat.horovod.torch as hvd

    hvd.init()
    torch.manual_seed(hvd.rank())
    data = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    model = torch.nn.Linear(4, 4).double()
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1), model.named_parameters())
    sampler, sizes = hvd.elastic.ElasticSampler(data), []

    @hvd.elastic.run
    def train(state):
        while state.epoch < EPOCHS:
            each = BATCH // hvd.size()
            for index, rows in enumerate(torch.utils.data.DataLoader(data, each, sampler=sampler)):
                if len(state.seen) == dies_at:
                    flags.set("dead")
                    os.kill(os.getpid(), signal.SIGKILL)
                while len(state.seen) == waits_at and hvd.size() < 3:
                    if meshkit.init()._communicator.client.membership.spares:
                        break
                    time.sleep(0.01)
                optimizer.zero_grad()
                (model(rows) - rows).square().mean().backward()
                optimizer.step()
                sampler.record_batch(index, each)
                state.seen.append(sorted(hvd.allgather(rows[:, 0]).tolist()))
                if index % 2:
                    state.commit()
            state.epoch += 1
            sampler.set_epoch(state.epoch)
            state.commit()
        return "trained"

    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, seen=[])
    state.register_reset_callbacks([lambda: sizes.append(hvd.size())])
    return train(state), sizes, state.seen, model.weight.detach().numpy()


def test_training_goes_back_to_the_last_commit_and_takes_in_a_newcomer(lab, flags):
    pytest.importorskip("torch")
    variables = {"MASTER_PORT": free_port(), "HOROVOD_ELASTIC": 1}
    ranks = lab.ranks(lambda rank: horovod_script(flags, 3 if rank == 0 else None, 5), 3, **variables)
    alone = lab.call(horovod_script, flags)
    flags.wait("dead")
    (newcomer,) = lab.ranks(lambda rank: horovod_script(flags), 3, only=[0], **variables)
    _, _, seen, weight = alone.value()
    for rank, sizes in [(ranks[1], [2, 3]), (ranks[2], [2, 3]), (newcomer, [3])]:
        assert (rank.value()[:3], rank.stderr) == (("trained", sizes, seen), "")
        np.testing.assert_allclose(rank.value()[3], weight, rtol=1e-9)


def test_a_model_in_place_of_a_none_is_taken_back_and_never_arrives_as_a_dict():
    torch = pytest.importorskip("torch")
    import meshkit.compat.horovod.torch as hvd

    state, newcomer = hvd.elastic.ObjectState(best=None), hvd.elastic.ObjectState(best=None)
    state.best = torch.nn.Linear(1, 1)
    state.restore()
    assert state.best is None
    state.best = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"state\.best is an object with a state_dict"):
        newcomer._load(state._snapshot())


def test_a_reset_gives_all_the_values_of_rank_0_and_the_modes_of_the_last_commit(lab):
    def work(rank):
        import torch

        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        model = torch.nn.Linear(1, 1)

        @hvd.elastic.run
        def train(state):
            if state.own is None:
                state.own = f"of rank {rank}"
                state.commit()
                model.eval().requires_grad_(False)
                rank == 2 and os.kill(os.getpid(), signal.SIGKILL)
                hvd.allreduce(torch.ones(1))
            return state.own, model.training, model.weight.requires_grad

        return train(hvd.elastic.TorchState(model, own=None))

    assert [rank.value() for rank in lab.ranks(work, 3, HOROVOD_ELASTIC=1)[:2]] == [("of rank 0", True, True)] * 2


@pytest.mark.heavy
def test_a_reset_to_a_commit_between_two_backward_passes_raises(lab):
    def work(rank):
        import torch

        import meshkit.compat.horovod.torch as hvd

        hvd.init()
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), backward_passes_per_step=2)

        @hvd.elastic.run
        def train(state):
            while state.passes < 2:
                model(torch.ones(1)).backward()
                state.passes += 1
                state.commit()
                rank and os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()

        with pytest.raises(ValueError, match=r"commit\(\) came between backward\(\) and step\(\)"):
            train(hvd.elastic.TorchState(model, optimizer, passes=0))

    lab.ranks(work, 2, HOROVOD_ELASTIC=1)[0].value()
