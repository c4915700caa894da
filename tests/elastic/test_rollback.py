"""Careless blocks, cut short at any point. The oracle is the same blocks on a second state, with none cut short."""

import collections
import dataclasses
import itertools
import random

import numpy as np
import pytest

import meshkit
from meshkit.elastic import copies, snapshot
from meshkit.elastic.rollback import Rollback
from meshkit.values.digests import digest_leaves

torch = pytest.importorskip("torch")

MEMBERS = (0, 1)
# With this limit, a weight of WIDTH by WIDTH is large.
WIDTH, SMALL = 8, 128


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(copies, "SMALL", SMALL)


class Loader:
    def __init__(self):
        self.at = self.loads = 0

    def __next__(self):
        self.at += 1
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at, self.loads = state["at"], self.loads + 1


@dataclasses.dataclass(slots=True)
class Best:
    score: float
    at: list


class Meter:
    def __init__(self, log):
        self.total, self.log = 0, log


class Script:
    """A training script's variables. It reaches most of its state by name, as scripts do."""

    def __init__(self):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH), torch.nn.Linear(WIDTH, WIDTH)]
        self.model = torch.nn.Sequential(*layers)
        self.model.calls = 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler, self.is_unscaled = torch.amp.GradScaler("cpu", 4.0, growth_interval=2), False
        self.ema = [parameter.detach() / 2 for parameter in self.model.parameters()]
        self.loader, self.log, self.best, self.seen = Loader(), [], Best(0, []), set()
        self.meter, self.recent, self.counts = Meter(self.log), collections.deque(maxlen=2), collections.Counter()
        self.table, self.numpy, self.python = np.zeros(100), np.random.default_rng(0), random.Random(0)
        self.generator, self.bytes = torch.Generator().manual_seed(0), bytearray(1)
        self.state = {name: thing for name, thing in vars(self).items() if name != "is_unscaled"} | {"tokens": 0}

    def backward(self):
        rows = torch.randn(4, WIDTH, generator=self.generator) + next(self.loader) + self.numpy.random()
        self.scaler.scale(self.model(rows.requires_grad_()).square().mean()).backward()

    def swap(self, how):
        for parameter, average in zip(self.model.parameters(), self.ema, strict=True):
            own = parameter.detach().clone()
            how(parameter, average.clone())
            average.copy_(own)

    def update(self, is_unscaled):
        if any(parameter.grad is not None for parameter in self.model.parameters()):
            self.scaler.step(self.optimizer), self.scaler.update()
        elif is_unscaled:
            self.scaler.update(4.0)

    def outcome(self):
        parameters = [(each.requires_grad, each.grad) for each in self.model.parameters()]
        modules = [(each.training, len(each._forward_hooks)) for each in self.model.modules()]
        held = {name: thing for name, thing in vars(self).items() if name not in ("state", "generator")}
        assert all(self.state[name] is thing for name, thing in held.items() if name in self.state)
        rest = {name: thing for name, thing in self.state.items() if name not in vars(self)}
        return digest_leaves([held, rest, parameters, modules, self.model.calls, self.generator.get_state()])


# What a block may do, and what can always be undone.
SLIPS = [
    Script.backward,
    Script.backward,
    lambda s: s.optimizer.zero_grad(),
    lambda s: s.optimizer.zero_grad(set_to_none=False),
    lambda s: torch.nn.utils.clip_grad_norm_(s.model.parameters(), 0.1),
    lambda s: s.model.train(not s.model.training),
    lambda s: s.model[0].requires_grad_(not s.model[0].bias.requires_grad),
    lambda s: s.model[2].register_forward_hook(lambda *_: None),
    lambda s: setattr(s.model, "calls", s.model.calls + 1),
    lambda s: s.model[2].bias.data.add_(1),
    lambda s: setattr(s.model[2].weight, "data", s.model[2].weight.data * 0.9),
    lambda s: s.scheduler.step(),
    lambda s: s.optimizer.param_groups[0].update(eps=s.optimizer.param_groups[0]["eps"] * 2),
    lambda s: s.state.update(tokens=s.state["tokens"] + 1),
    lambda s: s.state.setdefault("added", []).append(1) if s.state["tokens"] % 2 else s.state.pop("added", None),
    lambda s: (s.log.append(s.python.random()), s.recent.append(len(s.log)), s.seen.add(len(s.log))),
    lambda s: (s.counts.update("ab"), s.bytes.append(1), s.log.append(s.numpy.spawn(1)[0].random())),
    lambda s: (setattr(s.best, "score", s.best.score + 1), s.best.at.append({"at": s.meter.total})),
    lambda s: setattr(s.meter, "total", s.meter.total + 1),
    lambda s: np.add.at(s.table, s.python.randrange(100), 1),
]
# These write to large tensors.
BLUNDERS = [
    lambda s: s.swap(lambda parameter, new: parameter.data.copy_(new)),
    lambda s: s.swap(lambda parameter, new: parameter.detach().copy_(new)),
    lambda s: s.model[0].weight.detach()[0, 1].add_(1),
    lambda s: s.optimizer.step(),
]


def play(seed, choices, is_disturbed):
    dice, losses, script = random.Random(seed), random.Random(-seed), Script()
    rollback = Rollback(script.state, 0)
    script.scaler.scale(torch.ones(1))

    def attempt(begin, actions):
        while is_disturbed and losses.random() < 0.5:
            begin()
            for action in actions[: losses.randint(1, len(actions))]:
                action(script)
            rollback.undo()
        begin()
        for action in actions:
            action(script)

    for number in range(4):
        unscales = dice.random() < 0.5
        actions = dice.choices(choices, k=5) + [lambda s: s.scaler.unscale_(s.optimizer)] * unscales
        attempt(lambda number=number: rollback.begin_block(number, MEMBERS), actions)
        rollback.finish_block(), rollback.keep()
        script.update(unscales)
        if dice.random() < 0.5:
            script.optimizer.zero_grad()
        if dice.random() < 0.3:
            attempt(rollback.begin_task, dice.choices(choices, k=3))
            rollback.keep()
    return script.outcome()


def verdicts(seeds, choices):
    for seed in seeds:
        try:
            yield "same" if play(seed, choices, True) == play(seed, choices, False) else f"wrong with seed {seed}"
        except meshkit.MeshError as error:
            assert str(error).startswith("state['"), error
            yield "raised"


quiet = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


@quiet
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 500), marks=pytest.mark.heavy)])
def test_a_careless_block_gives_the_undisturbed_result_or_raises(seeds):
    assert set(verdicts(seeds, SLIPS)) == {"same"}
    assert set(verdicts(seeds, SLIPS + BLUNDERS)) == {"same", "raised"}


FAULTS = [
    (copies.ArrayCopies, "restore", lambda self: []),
    (copies._KeptTensor, "was_written", lambda self: self.is_whole),
    (copies._KeptTensor, "is_in_place", lambda self: True),
    (snapshot.StateSnapshot, "restore_objects", lambda self: []),
    (snapshot, "_restore_slots", lambda thing, saved: None),
]


@quiet
@pytest.mark.parametrize(("owner", "name", "fault"), FAULTS, ids=[name for _, name, _ in FAULTS])
def test_a_planted_fault_is_caught(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert any(verdict.startswith("wrong") for verdict in verdicts(range(25), SLIPS + BLUNDERS))


def running(state, block=lambda: None, steps=1):
    """A rollback that has seen some steps commit."""
    rollback = Rollback(state, 0)
    for number in range(steps):
        rollback.begin_block(number, MEMBERS), block(), rollback.finish_block(), rollback.keep()
    return rollback


@pytest.mark.parametrize(
    "write", [lambda weight: weight.data.neg_(), lambda weight: weight.detach()[0, 1].add_(1)], ids=["data", "counted"]
)
def test_a_large_tensor_raises_with_its_path_in_a_block_and_is_put_back_in_a_task(write):
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH))
    before, rollback = model[0].weight.tolist(), running({"model": model})
    rollback.begin_task(), write(model[0].weight), rollback.undo()
    assert model[0].weight.tolist() == before
    rollback.begin_block(1, MEMBERS), write(model[0].weight)
    with pytest.raises(meshkit.MeshError, match=r"state\['model'\]\.0\.weight may have been changed"):
        rollback.undo()


def test_a_large_tensor_that_blocks_write_to_is_copied_even_if_the_sample_misses_it():
    queue = torch.zeros(1000)
    rollback = running({"queue": queue}, lambda: queue.data[1].add_(1), steps=3)
    rollback.begin_block(3, MEMBERS), queue.data[1].add_(1), rollback.undo()
    assert queue[1] == 3


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_beyond_the_budget_a_change_to_one_element_raises_and_one_that_was_reversed_does_not(monkeypatch, make):
    monkeypatch.setattr(copies, "BUDGET", 0)
    rollback = running({"nested": [big := make(5000)]})
    rollback.begin_task()
    big[3001] = 1
    big[3001] = 0
    rollback.undo(), rollback.begin_task()
    big[3001] = 1
    with pytest.raises(meshkit.MeshError, match=r"state\['nested'\]\[0\] .* too large"):
        rollback.undo()


def test_an_object_that_cannot_be_put_back_raises_only_if_it_has_changed():
    rollback = running({"numbers": (numbers := iter([1, 2])), "loader": (loader := Loader())})
    rollback.begin_block(1, MEMBERS), rollback.undo()
    assert loader.loads == 0
    rollback.begin_block(1, MEMBERS), next(numbers)
    with pytest.raises(meshkit.MeshError, match=r"state\['numbers'\] may have been changed"):
        rollback.undo()


def test_an_iterator_that_its_loader_does_not_wind_back_raises_before_the_vote():
    class Iterable:
        """As torchdata's loader, it gives a loaded position only to its next iterator."""

        def __iter__(self):
            return self.current

        def state_dict(self):
            return self.current.state_dict()

        def load_state_dict(self, state):
            self.current = Loader()
            self.current.load_state_dict(state)

    (loader := Iterable()).load_state_dict({"at": 0})
    stale, rollback = iter(loader), running({"loader": loader})
    rollback.begin_block(1, MEMBERS), next(stale), rollback.undo()
    rollback.begin_block(1, MEMBERS), next(stale)
    with pytest.raises(meshkit.MeshError, match=r"state\['loader'\] was put back"):
        rollback.finish_block()
    assert next(iter(loader)) == 1
    rollback.finish_block()


@pytest.mark.parametrize(("are_equal", "clears", "has_lost"), [*itertools.product([False, True], repeat=3)])
def test_pending_gradients_raise_only_if_they_differ_and_are_added_to_after_a_loss(are_equal, clears, has_lost):
    weight = torch.ones(100, requires_grad=True)
    rollback = Rollback({"weight": weight}, 0)
    rollback.begin_block(0, MEMBERS), weight.sum().backward()
    rollback.gradients.compare(0, [checksum := rollback.finish_block(), checksum + (not are_equal)])
    rollback.keep(), rollback.begin_block(1, MEMBERS[:1] if has_lost else (*MEMBERS, 2))
    if clears:
        weight.grad.zero_()
    weight.sum().backward()
    if has_lost and not (are_equal or clears):
        with pytest.raises(meshkit.MeshError, match=r"state\['weight'\] has a gradient from an earlier step"):
            rollback.finish_block()
    else:
        rollback.finish_block()
        assert weight.grad.unique().tolist() == [1 if clears else 2]


def test_tensors_of_every_sort_are_put_back():
    with torch.inference_mode():
        inferred = torch.ones(2)
    embedding = torch.nn.Embedding(3, 2, sparse=True)
    embedding(torch.tensor([0])).sum().backward()
    dense = [torch.ones(2, dtype=dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64)]
    dense += [torch.ones(WIDTH, WIDTH).T, torch.ones(4)[::2], torch.ones(()), torch.ones(0), inferred]
    state = {"dense": dense, "embedding": embedding, "others": [torch.ones(1).expand(999), torch.eye(2).to_sparse()]}
    state["nan"], state["result"] = torch.full((999,), torch.nan), embedding.weight * 2
    before, rollback = digest_leaves([state, embedding.weight.grad]), running(state, steps=2)
    rollback.begin_task()
    embedding(torch.tensor([1])).sum().backward()
    state["others"][1].mul_(2)
    with torch.inference_mode():
        for tensor in dense:
            tensor.zero_()
    rollback.undo()
    assert digest_leaves([state, embedding.weight.grad]) == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap",
    [torch.jit.script, lambda net: torch.compile(net, backend="eager"), torch.optim.swa_utils.AveragedModel],
    ids=["scripted", "compiled", "averaged"],
)
def test_a_wrapped_module_is_put_back(wrap):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    before, rollback = digest_leaves(model.state_dict()), running({"model": model})
    rollback.begin_block(1, MEMBERS), model(torch.randn(3, 2)).sum().backward(), model.eval(), rollback.undo()
    assert digest_leaves(model.state_dict()) == before
    assert all(part.training for part in model.modules()) and all(each.grad is None for each in model.parameters())


def test_the_wrappers_pending_gradients_are_never_in_doubt():
    from meshkit.compat.torch import DistributedDataParallel

    model = DistributedDataParallel(net := torch.nn.Linear(1, 1))
    net.weight.grad = torch.ones(1, 1)
    newcomer = Rollback({"model": model}, None)
    newcomer.begin_block(5, MEMBERS)
    assert (newcomer.finish_block(), net.weight.grad.item()) == (None, 1)
