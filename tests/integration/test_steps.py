"""steps() in real processes. The oracle is the same training in one undisturbed process."""

import collections
import itertools
import json
import os
import signal
import socket
import sys
import time
import types
import urllib.request
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import meshkit
from meshkit.elastic import step_loop, transfer
from meshkit.launch.locate import derived_port

import gpus
from harness import BIN, free_port, heavy, until
from training import reset_links, train, undisturbed


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_in(module, name, after):
    """Kills this process in a function of meshkit's, once that has been called so often."""
    function, calls = getattr(module, name), itertools.count()
    setattr(module, name, lambda *arguments: function(*arguments) if next(calls) < after else die())


def is_vote(verb, vote, step):
    return verb == "end of step" and (vote[0] if type(vote) is tuple else vote) // 8 == step


def failed(tries):
    return [number for number, _, _, committed in tries if not committed]


def hold_until_size(size, flags, at):
    """Keeps the job in step `at` until a newcomer is known, so that a test needs no timing."""

    def inside(step):
        if step.number == at and meshkit.world_size() < size:
            flags.set("held")
            membership = meshkit.init()._communicator.client.membership
            until(lambda: membership.spares >= size - meshkit.world_size())

    return inside


def one_more(lab, function, master, size=1, **variables):
    """Starts a process without a rank, which founds the job or is added to it. It comes in a list, as ranks do."""
    return [
        lab.call(function, 0, MESHKIT_MASTER=master.address, MESHKIT_JOB="job", MESHKIT_WORLD_SIZE=size, **variables)
    ]


@pytest.mark.parametrize("transport", ["auto", *heavy("tcp", "relay")])
def test_ranks_that_die_raise_and_leave_cost_a_step_each_and_subgroups_of_old_views_say_so(lab, transport):
    def work(rank):
        world, groups, errors = meshkit.init(), [], []

        def inside(step):
            if (rank, step.number) == (0, 2):
                die()
            if (rank, step.number) == (3, 4):
                raise OSError("a bad batch")
            if (rank, step.number) == (2, 6):
                sys.exit(0)
            if step.regrouped or not groups:  # the lost rank never makes the one of this step
                for old in groups[-1:]:
                    with pytest.raises(meshkit.MeshError, match="of an earlier view") as caught:
                        old.barrier()
                    errors.append(caught.type)
                groups.append(meshkit.new_group(range(meshkit.world_size())))
            assert groups[-1].all_reduce(1) == world.world_size()

        try:
            return *train(8, inside, salt=rank), errors, meshkit.all_gather(rank)
        except OSError:
            time.sleep(60)  # nobody waits for it

    ranks = lab.ranks(work, 5, MESHKIT_TRANSPORT=transport)
    for rank in (ranks[1], ranks[4]):
        result, tries, errors, left = rank.value()
        assert (result, failed(tries), left, rank.stderr) == (undisturbed(8), [2, 4, 6], [1, 4], "")
        assert [(n, size) for n, size, regrouped, _ in tries if regrouped] == [(0, 5), (2, 4), (4, 3), (6, 2)]
        assert errors == [meshkit.MeshError] * 3


def test_a_step_commits_everywhere_if_one_survivor_has_finished_the_vote(lab):
    def work(rank):
        gather = step_loop.gather_metadata

        def vote(group, verb, vote):
            ballots = gather(group, verb, vote)
            if is_vote(verb, vote, 3) and rank == 2:
                die()
            if is_vote(verb, vote, 3) and rank == 1:  # as if rank 2 had died before its vote got here
                raise meshkit.PeerLostError("lost")
            return ballots

        step_loop.gather_metadata = vote
        return train(4)

    for result, tries in [rank.value() for rank in lab.ranks(work, 3)[:2]]:
        assert (result, failed(tries)) == (undisturbed(4), [])


def test_a_last_step_commits_everywhere_if_the_only_rank_to_finish_its_vote_has_left_with_a_break(lab, flags):
    def work(rank):
        gather, verdicts = step_loop.gather_metadata, []

        def vote(group, verb, vote):
            ballots = gather(group, verb, vote)
            if is_vote(verb, vote, 1) and rank:
                flags.set("held"), flags.wait("spare")
                rank == 1 or die()
                raise meshkit.PeerLostError("lost")
            return ballots

        step_loop.gather_metadata = vote
        for step in meshkit.steps({}, min_size=2):
            with step:
                pass
            verdicts.append(step.committed)
            if step.committed and step.number == 1:
                break
        flags.wait("spare")
        return verdicts

    master = lab.master()
    first, second, _ = lab.ranks(work, 3, master)
    flags.wait("held")
    (spare,) = one_more(lab, work, master, 3, MESHKIT_STALL_WARNING=0.2)
    until(lambda: "this process is a spare" in spare.stderr)
    flags.set("spare")
    assert [first.value(), second.value()] == [[True, True]] * 2
    assert (spare.wait(), "has finished without this spare" in spare.stderr) == (0, True)


@pytest.mark.parametrize("total", [2, None])
def test_a_loss_that_finds_one_rank_in_the_next_loop_costs_no_step_of_either(lab, total):
    def work(rank):
        gather, state, regrouped = step_loop.gather_metadata, {"done": []}, []

        def vote(group, verb, vote):
            ballots = gather(group, verb, vote)
            if is_vote(verb, vote, 2) and rank and group.world_size() == 3:
                rank == 1 or die()
                raise meshkit.PeerLostError("lost")
            return ballots

        step_loop.gather_metadata = vote
        for epoch in "ab":
            for step in meshkit.steps(state, total=total):
                with step:
                    regrouped.append(step.regrouped)
                if step.committed:
                    state["done"].append(f"{epoch}{step.number}")
                    if step.number == 1 and not total:
                        break
        with pytest.raises(meshkit.PeerLostError, match=r"down to 2 of the 3 ranks .* only its first steps"):
            next(meshkit.steps(state, min_size=3))
        return state["done"], regrouped

    for rank in lab.ranks(work, 3)[:2]:
        assert rank.value() == (["a0", "a1", "b0", "b1"], [True, False, True, False])


@pytest.mark.parametrize("total", [2, None])
def test_a_loss_that_finds_one_rank_in_a_shrink_behind_the_loop_takes_the_others_there_too(lab, total):
    def work(rank):
        gather, done = step_loop.gather_metadata, []

        def vote(group, verb, vote):
            ballots = gather(group, verb, vote)
            if is_vote(verb, vote, 2) and rank and group.world_size() == 3:
                rank == 1 or die()
                group.recv(2)
            return ballots

        step_loop.gather_metadata = vote
        for step in meshkit.steps({}, total=total):
            with step:
                pass
            if step.committed:
                done.append(step.number)
                if step.number == 1 and not total:
                    break
        with pytest.raises(meshkit.PeerLostError, match="rank 2"):
            meshkit.barrier()
        meshkit.shrink()
        return done, meshkit.all_gather(rank), train(2)[0]

    for rank in lab.ranks(work, 3)[:2]:
        assert rank.value() == ([0, 1], [0, 1], undisturbed(2))


def test_steps_say_so_if_another_rank_calls_shrink_before_them(lab):
    def work(rank):
        meshkit.barrier()
        if rank == 0:
            with pytest.raises(meshkit.PeerLostError):
                meshkit.recv(2)
            return meshkit.shrink().world_size()
        rank == 1 or die()
        with pytest.raises(meshkit.PeerLostError, match="another rank is outside it and has called shrink"):
            train(2)

    assert [rank.value() for rank in lab.ranks(work, 3)[:2]] == [2, None]


def test_a_mismatch_in_a_subgroup_is_raised_on_every_rank(lab):
    def work(rank):
        train(3, lambda step: rank < 2 and meshkit.new_group([0, 1]).all_reduce(np.ones(rank + 1)))

    for rank in lab.ranks(work, 3):
        assert "the ranks disagree about value" in str(rank.error(meshkit.MismatchError))


def test_a_rank_that_keeps_failing_for_no_loss_is_given_up(lab):
    def work(rank):
        def inside(step):
            if rank == 0 and step.number == 1:
                raise meshkit.PeerLostError("of some other job")

        return train(3, inside)

    first, second = lab.ranks(work, 2)
    assert "3 times in one step" in str(first.error(meshkit.PeerLostError))
    result, tries = second.value()
    assert (result, failed(tries)) == (undisturbed(3), [1, 1, 1])


def test_ranks_that_start_unalike_all_raise(lab):
    shapes = lab.ranks(lambda rank: train(2, width=4 + rank), 2)
    totals = lab.ranks(lambda rank: train(2 + rank), 2)
    for rank in shapes:
        assert "on rank 1, state['weights'] is an int64 array of shape (5,)" in str(rank.error(meshkit.MismatchError))
    for rank in totals:
        assert "disagree about the arguments of steps()" in str(rank.error(meshkit.MismatchError))


@pytest.mark.parametrize("is_standalone", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_newcomers_fill_up_to_min_size_and_spares_wait_for_room(lab, flags, is_standalone):
    def work(name):
        def inside(step):
            if (name, step.number) in [(0, 2), (1, 4)]:
                name == 0 or flags.wait("spare")
                die()
            flags.set(f"{name} steps")

        return train(6, inside, salt=0 if name == 0 else 5, min_size=2)

    master = lab.master() if is_standalone else None
    # A new master grants its first lease only after the liveness timeout.
    times = {"MESHKIT_STALL_WARNING": 0.6, "MESHKIT_LIVENESS_TIMEOUT": 5}
    variables = {"MASTER_PORT": free_port(), "MESHKIT_JOB": "job", **times}

    def start(name, function=work):
        return lab.ranks(lambda rank: function(name), 2, master, only=[int(name == 1)], **variables)[0]

    def add(name):
        where = master or SimpleNamespace(address=f"127.0.0.1:{derived_port(variables['MASTER_PORT'], 'job')}")
        return one_more(lab, lambda rank: work(name), where, 2, **times)[0]

    first, second = start(0), start(1)
    until(lambda: "down to 1 of the 2 ranks that min_size asks for" in second.stderr)
    other = start("other", lambda name: meshkit.barrier())
    for wrong, words in [({"width": 9}, "is an int64 array of shape (9,)"), ({"max_size": 3}, "max_size=3 here")]:
        rank = start("wrong", lambda name, wrong=wrong: train(6, min_size=2, **wrong))
        assert words in str(rank.error(meshkit.MismatchError))
    assert "admits only a process whose first call is steps()" in str(other.error(meshkit.JoinError))
    newcomer = start("newcomer")
    flags.wait("newcomer steps")
    spare = add("spare")
    until(lambda: "this process is a spare" in spare.stderr)
    idle = add("idle")
    until(lambda: "this process is a spare" in idle.stderr)
    flags.set("spare")
    assert newcomer.value() == (undisturbed(6), [(2, 2, True, True), (3, 2, False, True), *newcomer.value()[1][2:]])
    assert spare.value() == (undisturbed(6), [(4, 2, True, True), (5, 2, False, True)])
    assert (idle.wait(), "has finished without this spare" in idle.stderr) == (0, True)
    assert first.wait() == second.wait() == -signal.SIGKILL


class Unreadable:
    def state_dict(self):
        raise OSError("not now")

    def load_state_dict(self, state):
        pass


UNSENDABLE = [(np.random.SeedSequence, "cannot send state['odd']: it is a numpy"), (Unreadable, "OSError: not now")]


@pytest.mark.parametrize(("make", "words"), UNSENDABLE)
def test_a_state_that_cannot_be_sent_stops_the_start_on_all_ranks_and_later_only_newcomers(lab, flags, make, words):
    def work(rank, odd=None):
        state = {"odd": odd and odd()}
        for step in meshkit.steps(state, total=3, max_size=2):
            with step:
                hold_until_size(2, flags, at=1)(step)
            state["odd"] = make()
        return step.number

    for rank in lab.ranks(lambda rank: work(rank, make), 2):
        assert words in str(rank.error(meshkit.MismatchError))
    master = lab.master()
    (holder,) = one_more(lab, work, master)
    flags.wait("held")
    (newcomer,) = one_more(lab, work, master)
    assert words in str(newcomer.error(meshkit.MismatchError))
    assert holder.value() == 2 and "no newcomer can come in" in holder.stderr


def test_a_newcomer_gets_keys_that_the_loop_has_added_and_its_own_lists_and_dicts_are_filled(lab, flags):
    def work(rank):
        history, seen, best, shared = [], set(), {"at": [], "stale": 0}, []
        state = {"history": history, "seen": seen, "metrics": {"best": best}, "a": shared, "b": shared}
        for step in meshkit.steps(state, total=3, max_size=2):
            with step:
                hold_until_size(2, flags, at=1)(step)
            if step.committed:
                history.append(step.number), seen.add(step.number), best["at"].append(step.number)
                if step.number == 0:
                    del best["stale"]
                    state.update(added=np.ones(2), a=[1], b=[2])
        return history, seen, best, state["added"].tolist(), state["a"], state["b"]

    master = lab.master()
    ranks = one_more(lab, work, master)
    flags.wait("held")
    for rank in ranks + one_more(lab, work, master):
        assert rank.value() == ([0, 1, 2], {0, 1, 2}, {"at": [0, 1, 2]}, [1, 1], [1], [2])


def test_a_newcomer_raises_if_the_loop_has_put_an_object_in_place_of_a_none(lab, flags):
    def work(rank):
        state = {"best": None}
        for step in meshkit.steps(state, total=3, max_size=2):
            with step:
                hold_until_size(2, flags, at=1)(step)
            if step.committed:
                state["best"] = types.SimpleNamespace(state_dict=dict, load_state_dict=print)
        return meshkit.world_size()

    def newcomer(rank):
        with pytest.raises(meshkit.MeshError, match=r"state\['best'\] is an object with a state_dict"):
            work(rank)
        return "refused"

    master = lab.master()
    (first,) = one_more(lab, work, master)
    flags.wait("held")
    assert [rank.value() for rank in (*one_more(lab, newcomer, master), first)] == ["refused", 1]


Layer = collections.namedtuple("Layer", "weights log")


def test_on_a_newcomer_what_is_shared_or_nested_stays_so_and_a_replaced_slice_leaves_its_data_alone(lab, flags):
    def work(rank):
        log, pair, data, flat = [], (np.zeros(1), []), np.arange(4), np.zeros(2)
        layer, ring = Layer(np.zeros(1), []), collections.deque([np.zeros(1), []], 2)
        state = {"late": None, "log": log, "again": {"log": log}, "pair": pair, "layer": layer, "ring": ring}
        state.update(centres=data[:2], views=[flat[:1], flat[1:]])
        held = [pair, layer, tuple(ring)]
        for step in meshkit.steps(state, total=3, max_size=2):
            with step:
                hold_until_size(2, flags, at=1)(step)
            if step.committed:
                if step.number == 0:
                    state["late"] = [log, pair[0]]
                log.append(step.number)
                flat += 1
                state["centres"] = state["centres"] + 10
                for array, numbers in held:
                    array += 1
                    numbers.append(step.number)
        return repr([state, held, data, flat])

    master = lab.master()
    (holder,) = one_more(lab, work, master)
    flags.wait("held")
    assert one_more(lab, work, master)[0].value() == holder.value()


def test_a_shared_object_stays_one_and_a_deques_limit_and_a_defaultdicts_factory_are_the_jobs(lab):
    def work(rank):
        population = [types.SimpleNamespace(age=0), bytearray(1)]
        state = {"population": population, "best": population[0], "seen": (population[1],)}
        state["replay"] = collections.deque([1], 2 if rank else 3)
        state["counts"] = counts = collections.defaultdict(int if rank else None)
        for step in meshkit.steps(state, total=2):
            with step:
                pass
            population[0].age += 1
            population[1][0] += 1
            state["replay"].append(step.number)
        return repr([state, counts])

    first, second = lab.ranks(work, 2)
    assert second.value() == first.value()


def test_the_next_launch_of_a_name_is_no_spare_of_the_one_that_is_finishing(lab, flags):
    def work(rank):
        train(2)
        if rank == 0:  # as if it wrote a checkpoint
            flags.wait("early")
        meshkit.shutdown()
        return train(3)[0]

    ranks = lab.ranks(work, 2, lab.master(), MESHKIT_STALL_WARNING=0.2)
    until(lambda: "still joining" in ranks[1].stderr)
    flags.set("early")
    assert [rank.value() for rank in ranks] == [undisturbed(3)] * 2


def test_a_replacement_that_comes_too_late_ends_or_says_why_it_waits(lab, flags):
    def work(rank):
        train(2, lambda step: (flags.set("running"), rank and die(), flags.wait("started")))

    def slow(rank):
        time.sleep(0.1)  # its age tells it from the next launch
        flags.set("started"), flags.wait("over")
        train(2)

    master = lab.master()
    ranks = lab.ranks(work, 2, master)
    flags.wait("running")
    time.sleep(0.02)  # a process's age is known to a tick
    (replacement,) = lab.ranks(slow, 2, master, only=[1])
    ranks[0].succeed()
    flags.set("over")
    assert (replacement.wait(10), "has finished without this spare" in replacement.stderr) == (0, True)
    (later,) = lab.ranks(work, 2, master, only=[1], MESHKIT_STALL_WARNING=0.2)
    until(lambda: "if this process is a replacement" in later.stderr)
    assert "init()" not in later.stderr


def test_the_replacement_of_a_rank_that_exits_in_mid_job_comes_in_and_the_master_tells_of_no_failure(lab, flags):
    def work(rank, leaves):
        def inside(step):
            if step.number == 1 and leaves and rank == 1:
                sys.exit(0)
            if step.number == 1:
                flags.wait("early")
            if step.number == 2 and not leaves:
                flags.set("dead"), die()

        return train(4, inside, min_size=2)[0]

    master = lab.master()
    first, second = lab.ranks(lambda rank: work(rank, True), 2, master, MESHKIT_STALL_WARNING=0.2)
    second.wait()
    (early,) = lab.ranks(lambda rank: work(rank, False), 2, master, only=[1], MESHKIT_STALL_WARNING=0.2)
    until(lambda: "still joining" in early.stderr)
    flags.set("early"), flags.wait("dead")
    status = [BIN / "meshkit", "status", "--master", master.address]
    text = until(lambda: (text := lab.start(status).succeed()) and "the job is down to 1" in text and text)
    assert "first failure" not in text
    (last,) = lab.ranks(lambda rank: train(4, min_size=2)[0], 2, master, only=[1])
    assert first.value() == last.value() == undisturbed(4)
    assert "it has failed" not in master.stderr and not lab.reports()


def test_a_change_of_members_waits_for_a_master_that_has_long_been_away(lab, flags):
    def work(rank):
        def inside(step):
            flags.set(rank), flags.wait("no master")
            if rank == 1:
                time.sleep(2)
                flags.set("dead"), die()

        train(2, inside)

    master = lab.master()
    survivor, _ = lab.ranks(work, 2, master, MESHKIT_LIVENESS_TIMEOUT=1, MESHKIT_JOIN_TIMEOUT=4)
    flags.wait(0, 1)
    master.kill(), flags.set("no master")
    assert "needs the master" in str(survivor.error(meshkit.PeerLostError))
    assert survivor.ended_at - flags.wait("dead") > 4


def test_a_job_that_loses_all_its_ranks_leaves_a_report(lab):
    lab.ranks(lambda rank: train(4, lambda step: step.number == rank + 1 and die()), 2, lab.master())
    until(lab.reports)


def test_status_and_the_page_show_the_view_the_step_the_spares_and_the_changes(lab, flags):
    def work(rank):
        def inside(step):
            if (rank, step.number) == (0, 1):
                die()
            if step.number == 3:
                flags.set("held"), flags.wait("never")

        train(5, inside)

    master = lab.master("--http-port", 0)
    lost, _ = lab.ranks(work, 2, master)
    flags.wait("held")
    (spare,) = lab.ranks(work, 2, master, only=[0])
    status = [BIN / "meshkit", "status", "--master", master.address]
    job = until(
        lambda: [j for j in json.loads(lab.start([*status, "--json"]).succeed())["jobs"] if j["elastic"]["spares"]]
    )
    host = socket.gethostname()
    change = f"view 1, at step 1: rank 0 ({host}, pid {lost.pid}) is gone"
    assert job[0]["elastic"] == {"view": 1, "step": 3, "spares": 1, "changes": [mock.ANY]}
    assert [rank["rank"] for rank in job[0]["ranks"]] == [1]
    link = lab.start([BIN / "meshkit", "status", "--master", master.address]).succeed().split()[-1]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link) as page:
        for text in (lab.start(status).succeed(), page.read().decode()):
            assert f"in view 1, at step 3, with 1 spare ({host}, pid {spare.pid})" in text and change in text


def test_below_min_size_the_wait_ends_at_join_timeout(lab):
    def work(rank):
        meshkit.init()._communicator.settings.__dict__["join_timeout"] = 0.7
        train(3, lambda step: rank and die(), min_size=2)

    error = lab.ranks(work, 2)[0].error(meshkit.MeshTimeoutError)
    assert "the join_timeout of 0.7 s has passed. the job is down to 1 of the 2 ranks" in str(error)


def test_a_job_of_one_grows_and_a_donors_death_is_one_more_loss(lab, flags):
    def work(name):
        if name == "second":  # it takes the state, and is then the donor, as the last holder on the host
            die_in(transfer, "_move", after=1)

        def inside(step):
            hold_until_size(2, flags, at=1)(step)
            flags.set(f"{name} steps")
            hold_until_size(3, flags, at=3)(step)

        return train(6, inside, salt=name != "first", max_size=3, width=100_000)

    master = lab.master()
    (first,) = one_more(lab, lambda rank: work("first"), master)
    flags.wait("held")
    (giver,) = one_more(lab, lambda rank: work("second"), master)
    flags.wait("second steps")
    (third,) = one_more(lab, lambda rank: work("third"), master)
    assert first.value()[0] == third.value()[0] == undisturbed(6, 100_000)
    assert giver.wait() == -signal.SIGKILL


def test_torch_state_goes_into_a_newcomers_own_buffers_and_its_unstepped_optimizer(lab, flags):
    def work(rank, is_alone=False):
        import torch

        torch.manual_seed(0 if is_alone else rank)
        model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6)).double()
        model[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        average, strided = torch.zeros(6, dtype=torch.bfloat16), np.zeros((4, 6))[:, ::2]
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "average": average, "strided": strided}
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        for step in meshkit.steps(state, total=8, min_size=1 if is_alone else 2):
            with step:
                if step.regrouped:
                    meshkit.assert_same([model.state_dict(), optimizer.state_dict(), average, strided])
                if rank == 1 and step.number == 3:
                    flags.set("dead"), die()
                optimizer.zero_grad()
                rows = step.share(torch.randn(10, 6, generator=torch.Generator().manual_seed(step.number)).double())
                ((model(rows) - rows).square().sum() / 10).backward()
                meshkit.all_reduce_([parameter.grad for parameter in model.parameters()])
            if step.committed:
                optimizer.step(), schedule.step()
                average += 1
                strided += step.number
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
        assert (state["average"] is average, average[0], strided[3, 2]) == (True, 8, 28)
        return model[0].weight.detach().numpy()

    port = free_port()
    first, _ = lab.ranks(work, 2, MASTER_PORT=port)
    alone = lab.call(work, 0, True)
    flags.wait("dead")
    (newcomer,) = lab.ranks(lambda rank: work(7), 2, only=[1], MASTER_PORT=port)
    assert np.array_equal(first.value(), newcomer.value())
    np.testing.assert_allclose(first.value(), alone.value(), rtol=1e-9)


@pytest.mark.heavy
def test_cuda_tensors_reach_a_newcomer_and_nccl_goes_on_in_each_view(lab, flags, either):
    def work(rank, is_newcomer=False):
        torch = gpus.attach()
        weights = torch.full((3_000_000,), 7.0 * rank).cuda()
        state = {"weights": weights, "momentum": None}
        for step in meshkit.steps(state, total=4, min_size=2):
            with step:
                if rank == 1 and step.number == 2 and not is_newcomer:
                    flags.set("dead"), die()
                total = meshkit.all_reduce_(torch.ones(3_000_000).cuda())
            if step.committed:
                weights.copy_((weights.cpu() + total.cpu()).cuda())
                if step.number == 0:
                    state["momentum"] = total
        assert state["weights"] is weights and state["momentum"].device == weights.device
        return weights.cpu().unique().tolist(), state["momentum"].cpu().unique().tolist()

    variables = {"MASTER_PORT": free_port(), "MESHKIT_NCCL": "on", **either}
    first, _ = lab.ranks(work, 2, **variables)
    flags.wait("dead")
    (newcomer,) = lab.ranks(lambda rank: work(rank, True), 2, only=[1], **variables)
    assert first.value() == newcomer.value() == ([8], [2])


RESPAWNED = """
    import os, pathlib, signal, sys, training

    def inside(step):
        victim = pathlib.Path(f"died-{step.number}")
        if step.number in (2, 4, 6) and os.environ["RANK"] == str(step.number // 2 % 2) and not victim.exists():
            victim.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    sys.stdout.write(f"{training.train(8, inside, min_size=int(sys.argv[1]))[0]}\\n")
    sys.exit(int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("budget", "min_size", "code", "status", "finishers"), [(3, 2, 0, 0, 2), (0, 1, 0, 137, 0), *heavy((9, 2, 5, 5, 2))]
)
def test_run_replaces_failed_ranks_and_succeeds_if_the_job_does(lab, budget, min_size, code, status, finishers):
    run = lab.start([BIN / "meshkit", "run", "-n", 2, "--respawn", budget, lab.script(RESPAWNED), min_size, code])
    assert (run.wait(), run.stdout) == (status, f"{undisturbed(8)}\n" * finishers), run.stderr
    assert run.stderr.count("signal 9 (Killed), and is replaced") == min(budget, 3)
    assert ("--respawn has none left" in run.stderr) == (budget == 0)
    until(lambda: not lab.living(), "all to end", deadline=5)


@pytest.mark.heavy
def test_run_gives_up_a_job_that_always_fails_once_no_replacement_is_left(lab, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import meshkit, os\nfor step in meshkit.steps({}):\n    os._exit(3)\n")
    run = lab.start([BIN / "meshkit", "run", "-n", "2", "--respawn", "3", script])
    assert (run.wait(), run.stderr.count("and is replaced")) == (3, 3)
    assert run.stderr.splitlines()[-1].startswith("meshkit run: the job failed, since ")


@pytest.mark.heavy
def test_run_replaces_a_frozen_rank(lab):
    script = lab.script(RESPAWNED.replace("(2, 4, 6)", "(2,)").replace("SIGKILL", "SIGSTOP"))
    run = lab.start([BIN / "meshkit", "run", "-n", 2, "--respawn", 1, script, 2, 0], MESHKIT_LIVENESS_TIMEOUT=2)
    assert run.succeed() == f"{undisturbed(8)}\n" * 2
    assert "the job has given up rank 1" in run.stderr


@pytest.mark.parametrize("keeps_failing", [False, *heavy(True)])
def test_a_reset_link_costs_one_step_and_only_ranks_that_stay_unable_to_talk_cost_a_rank(lab, keeps_failing):
    def work(rank):
        def inside(step):
            if rank == 0 and step.number == 2 and (not step.regrouped or keeps_failing) and meshkit.world_size() > 1:
                reset_links()

        return train(4, inside)

    first, second = lab.ranks(work, 2, MESHKIT_TRANSPORT="tcp")
    result, tries = first.value()
    assert (result, failed(tries), tries[-1][1]) == (undisturbed(4), *[([2], 2), ([2] * 3, 1)][keeps_failing])
    if keeps_failing:
        assert "although both still run" in str(second.error(meshkit.PeerLostError))
    else:
        assert second.value() == (result, tries)


def test_on_one_host_any_rank_starts_the_master_again(lab, flags):
    def work(rank):
        def inside(step):
            if step.number == 2 and not step.regrouped:
                flags.set(rank), flags.wait("killed")

        return train(4, inside)[0]

    ranks = lab.ranks(work, 3)
    flags.wait(0, 1, 2)
    lab.embedded_masters()[0].kill(), ranks[0].kill()
    flags.set("killed")
    assert [rank.value() for rank in ranks[1:]] == [undisturbed(4)] * 2


# ---- Several hosts, with an embedded master ----


def on_hosts(lab, network, work, layout, **variables):
    hosts = [network.host() for _ in range(max(layout) + 1)]
    variables = {"MASTER_ADDR": hosts[0].address, "MESHKIT_LIVENESS_TIMEOUT": 2, **variables}
    return hosts, lab.ranks(work, len(layout), prefixes=[hosts[n].prefix for n in layout], **variables)


def pausing(flags, *numbers):
    def work(rank):
        def inside(step):
            if step.number in numbers:
                flags.set(f"{rank} at {step.number}"), flags.wait(f"go on {step.number}")

        return train(6, inside)

    return work


def kill_host(lab, host):
    namespace = os.stat(f"/run/netns/{host.namespace}").st_ino
    for process in lab.living():
        if os.path.exists(f"/proc/{process.pid}/ns/net") and os.stat(f"/proc/{process.pid}/ns/net").st_ino == namespace:
            process.kill()


@pytest.mark.parametrize("transport", ["auto", pytest.param("relay", marks=pytest.mark.heavy)])
def test_the_master_moves_twice_and_shrink_and_verdicts_work_as_before(lab, network, flags, transport):
    def work(rank):
        blamed = []
        for turn in range(2):
            meshkit.barrier()
            flags.set(f"{rank} at {turn}"), flags.wait(f"go on {turn}")
            try:
                meshkit.barrier()
            except meshkit.PeerLostError as error:
                blamed.append(error.ranks)
                meshkit.shrink()
        return blamed, meshkit.all_gather(rank)

    hosts, ranks = on_hosts(lab, network, work, [0, 1, 2, 2], MESHKIT_TRANSPORT=transport)
    for turn in range(2):
        flags.wait(*(f"{rank} at {turn}" for rank in range(turn, 4)))
        kill_host(lab, hosts[turn])
        flags.set(f"go on {turn}")
    assert [rank.value() for rank in ranks[2:]] == [([[0], [0]], [2, 3])] * 2


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["drop", "reject"])
def test_the_old_master_is_fenced_when_its_host_is_cut_off(lab, network, flags, how):
    hosts, ranks = on_hosts(lab, network, pausing(flags, 2, 4), [0, 1, 2])
    flags.wait("0 at 2", "1 at 2", "2 at 2")
    if how == "drop":
        hosts[0].cut_off()
    for host, others in [(hosts[0], hosts[1:]), *((host, hosts[:1]) for host in hosts[1:])] * (how == "reject"):
        host.filter_input(*(f"ip saddr {other.address} tcp flags != rst reject with tcp reset" for other in others))
    flags.set("go on 2")
    flags.wait("1 at 4", "2 at 4")
    for host in hosts:
        host.filter_input()
    flags.set("go on 4")
    assert [rank.value()[0] for rank in ranks[1:]] == [undisturbed(6)] * 2
    ranks[0].error(meshkit.PeerLostError)
    assert not flags.is_set("0 at 4")


def test_a_master_that_lives_needs_no_majority_against_the_dead_and_takes_no_newcomer_across_hosts(lab, network, flags):
    port = free_port()
    hosts, ranks = on_hosts(lab, network, pausing(flags, 2), [0, 1, 1], MASTER_PORT=port)
    flags.wait("0 at 2", "1 at 2", "2 at 2")
    variables = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": port}
    (newcomer,) = lab.ranks(pausing(flags), 3, only=[1], prefixes={1: hosts[1].prefix}, **variables)
    assert "newcomers need a standalone master" in str(newcomer.error(meshkit.JoinError))
    ranks[1].kill(), ranks[2].kill()
    flags.set("go on 2")
    assert ranks[0].value()[0] == undisturbed(6)


@pytest.mark.heavy
def test_half_of_the_ranks_do_not_go_on_without_the_masters_host(lab, network, flags):
    hosts, ranks = on_hosts(lab, network, pausing(flags, 2), [0, 1])
    flags.wait("0 at 2", "1 at 2")
    kill_host(lab, hosts[0])
    flags.set("go on 2")
    assert "only if more than half of the ranks" in str(ranks[1].error(meshkit.PeerLostError))
