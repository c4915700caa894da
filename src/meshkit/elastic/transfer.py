"""Moves a job's state from one rank to others: its outline as a value, and its arrays straight between the buffers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any

from meshkit.algorithms import pieces
from meshkit.algorithms.executor import Executor
from meshkit.collectives import rooted
from meshkit.collectives.from_gpu import staged
from meshkit.collectives.opening import open_call
from meshkit.collectives.payloads import Outgoing
from meshkit.core.call import Call, Steps
from meshkit.elastic import generators, torch_state
from meshkit.elastic.module_attributes import ModuleAttributes
from meshkit.elastic.refilling import UnfillableError, children_of, homes_for, rebuilt, refilled, ties_in
from meshkit.errors import ConfigError, MeshError, PayloadError, PeerLostError
from meshkit.group import Group, communicator_of
from meshkit.process import interrupts
from meshkit.text import describe_exception, printable
from meshkit.values import aliasing, blocks, containers, graphs, pytree, tensors
from meshkit.values.blocks import Block, Spec
from meshkit.values.codec.encode import UnsendableError

State = MutableMapping[Any, Any]

# What is copied from or to a GPU at once, and so the most further memory that a donor needs.
_BATCH, _PIECE = 32 << 20, 8 << 20
_VERB = "state transfer"
# The start of the paths of what `torch_state` describes. No path in the state begins so.
_EXTRAS = "torch"


def check(state: State) -> None:
    """Raises for a state that could not be filled in place, or that no rank has the whole of."""

    def refuse_objects(path: str, leaf: Any) -> None:
        """Such an object in a list would be replaced, and the script would go on with its old one."""
        if _has_state_dict(leaf):
            raise ConfigError(f"state{printable(path, 200)} has a state_dict(), and so needs a key of its own")

    rebuilt({key: thing for key, thing in state.items() if not _has_state_dict(thing)}, "", refuse_objects, True)
    torch_state.check(state)


def give(group: Group, state: State, attributes: ModuleAttributes) -> str:
    """Returns why the state cannot be sent, if it cannot. To raise that would cost the job one holder after another."""
    buffers: dict[str, Any] = {}
    random: dict[str, Any] = {}

    def set_aside(path: str, leaf: Any) -> Any:
        if pytree.is_plain_buffer(leaf):
            buffers[path] = leaf
        elif data := generators.as_data(leaf):
            random[path] = data
        else:
            return leaf

    try:
        outline = rebuilt(_snapshot(state), "", set_aside, every_leaf=True)
        torch_state.check(state)
        extras = rebuilt(
            torch_state.describe(state) | {"attributes": attributes.changes()}, _EXTRAS, buffers.__setitem__
        )
    except Exception as error:
        interrupts.reraise_interrupt(error)
        return str(_announce(group, f"cannot read the state: {describe_exception(error)}", group.rank()))
    # Tied buffers are told by the first one's path.
    firsts: dict[Hashable, str] = {}
    table = [
        (path, tuple(_spec(buffer)), firsts.setdefault(_memory(buffer), path), _is_on_gpu(buffer), _is_part(buffer))
        for path, buffer in buffers.items()
    ]
    objects = [key for key, thing in state.items() if _has_state_dict(thing)]
    ties = ties_in(_without(state, objects))
    announced = _announce(group, (outline, extras, random, table, objects, ties), group.rank())
    if isinstance(announced, str):
        return announced
    _stream(group, list(buffers.values()), group.rank())
    return ""


def take(group: Group, state: State, attributes: ModuleAttributes, donor: int) -> str:
    """Returns why the donor's state does not fit this rank's, if it does not."""
    if isinstance(announced := _announce(group, None, donor), str):
        return f"the job's state did not arrive, because the rank that has it {printable(announced, 1000)}"
    outline, extras, random, table, objects, ties = announced
    torch_state.set_modes(state, extras["modes"])
    own: dict[str, Any] = {}
    rebuilt(_snapshot(state), "", own.__setitem__)
    own_extras = torch_state.describe(state)
    rebuilt(own_extras, _EXTRAS, own.__setitem__)
    targets = _targets(table, own)
    _stream(group, list(targets.values()), donor)
    targets |= {path: generators.from_data(*data) for path, data in random.items()}
    arrived = rebuilt(outline, "", targets.get, every_leaf=True)
    extras = rebuilt(extras, _EXTRAS, targets.get, every_leaf=True)
    attributes.apply(extras["attributes"])
    return _load(state, arrived, objects, ties) or torch_state.apply(state, extras, own_extras["ties"])


def _has_state_dict(thing: object) -> bool:
    return containers.has_state_dict(thing, loads=True)


def _snapshot(state: State) -> dict[Any, Any]:
    return {key: thing.state_dict() if _has_state_dict(thing) else thing for key, thing in state.items()}


def _without(state: State, keys: list[Any]) -> dict[Any, Any]:
    """The keys stay, since a path may count them."""
    return {key: None if key in keys else thing for key, thing in state.items()}


def _load(state: State, arrived: dict[Any, Any], objects: list[Any], ties: dict[str, str]) -> str:
    """The loop may have added keys. Only those of `objects`, which have a state_dict(), cannot be made here."""
    if keys := (state.keys() - arrived.keys()) | (set(objects) - state.keys()):
        odd = printable(", ".join(sorted(map(repr, keys))), 200)
        return f"the state has other keys than the job's: {odd}. Put them in before the loop, and remove none"
    homes = homes_for(_without(arrived, objects), dict(state), ties)
    for key, path, value in children_of(arrived, ""):
        own, heading = state.get(key), f"state[{printable(repr(key), 100)}]"
        if _has_state_dict(own):
            try:
                state[key].load_state_dict(value)
            except Exception as error:
                interrupts.reraise_interrupt(error)
                return f"{heading} cannot load the job's state: {describe_exception(error)}"
        elif key in objects:
            cure = "Make it before the loop, or keep a copy of its state_dict() instead"
            return f"{heading} is an object with a state_dict() in the job, and none here to load that into. {cure}"
        elif pytree.is_plain_buffer(own) and not (pytree.is_plain_buffer(value) and _spec(own) == _spec(value)):
            cure = "An array is filled in place, so start one whose shape or dtype changes as None"
            return f"{heading} is {pytree.describe(own)}, and the job's is {pytree.describe(value)}. {cure}"
        else:
            try:
                state[key] = refilled(value, path, homes)
            except UnfillableError as error:
                return str(error)
    return ""


# ---- Buffers ----


def _spec(buffer: Any) -> Spec:
    spec = pytree.spec_of(buffer)
    assert spec is not None
    return spec


def _memory(buffer: Any) -> Hashable:
    if tensors.is_tensor(buffer):
        return buffer.device, buffer.data_ptr(), buffer.stride(), str(_spec(buffer))
    return buffer.ctypes.data, buffer.strides, str(_spec(buffer))


def _targets(table: list[tuple[str, Any, str, bool, bool]], own: dict[str, Any]) -> dict[str, Any]:
    """By path: this rank's own buffer if it will do, or else one that it is tied to, or else a new one."""
    targets: dict[str, Any] = {}
    shared: dict[str, Any] = {}
    holds: dict[Hashable, str] = {}
    gpu = next((buffer.device for buffer in own.values() if _is_on_gpu(buffer)), "cuda")
    for path, facts, first, _, is_part in table:
        spec, buffer = blocks.read_spec(facts), own.get(path)
        fits = buffer is not None and str(_spec(buffer)) == str(spec) and _is_writable(buffer)
        # A slice that the job has replaced, such as first centres taken from the data, must not be written to.
        fits = fits and (is_part or not _is_part(buffer))
        # Memory that is one here and two on the donor cannot hold both.
        if fits and (not spec.nbytes or holds.setdefault(_memory(buffer), first) == first):
            targets[path] = buffer
            shared.setdefault(first, buffer)
    for _, facts, first, is_on_gpu, _ in table:
        if first not in shared:
            shared[first] = _allocated(blocks.read_spec(facts), gpu if is_on_gpu else None)
    return {path: targets.get(path, shared[first]) for path, _, first, _, _ in table}


def _is_part(buffer: Any) -> bool:
    """Whether it is a view of a larger array."""
    whole = buffer._base if tensors.is_tensor(buffer) else buffer.base
    return pytree.is_plain_buffer(whole) and bool(whole.nbytes > buffer.nbytes)


def _is_writable(buffer: Any) -> bool:
    return (tensors.is_tensor(buffer) or buffer.flags.writeable) and not aliasing.overlaps_itself(buffer)


def _is_on_gpu(buffer: Any) -> bool:
    return tensors.is_tensor(buffer) and bool(buffer.is_cuda)


def _allocated(spec: Spec, gpu: object = None) -> Any:
    if gpu is not None and tensors.torch().cuda.is_available():
        return tensors.torch().empty(spec.shape, dtype=tensors.dtype_named(spec.dtype), device=gpu)
    return blocks.allocate(spec).origin


# ---- On the links ----


def _announce(group: Group, value: Any, donor: int) -> Any:
    """If the donor cannot send the value, all get a string that says why.

    A receiver that cannot rebuild the value raises. To the other ranks, that is a loss.
    """
    call = communicator_of(group).collective(_VERB, "", None)
    call.on_graph = graphs.as_pickled
    try:
        return communicator_of(group).run(call, _broadcast_or_explain(call, value, donor))
    except PayloadError as error:
        if donor in error.ranks:
            return f"cannot send it: {error}"
        if group.rank() in error.ranks or not error.ranks:
            raise
        raise PeerLostError(str(error), error.ranks) from None


def _broadcast_or_explain(call: Call, value: Any, donor: int) -> Steps[Any]:
    inline = call.scope.tuning.inline
    try:
        own = yield from staged(call, Outgoing, call, value, inline)
    except UnsendableError as error:
        # The first step leads from the announcement to the state's outline.
        own = Outgoing(call, f"cannot send state{printable(''.join(error.path[1:]), 200)}: {error.reason}", inline)
    return (yield from rooted.broadcast_encoded(call, own, donor))


def _pieces(buffer: Any) -> Iterator[Any]:
    """Cut by the shape alone, so that all ranks cut alike."""
    nbytes = _spec(buffer).nbytes
    if nbytes <= _PIECE or not buffer.ndim:
        yield buffer
    elif (rows := _PIECE * len(buffer) // nbytes) == 0:
        for row in range(len(buffer)):
            yield from _pieces(buffer[row, ...])
    else:
        yield from (buffer[start : start + rows] for start in range(0, len(buffer), rows))


def _batches(buffers: list[Any]) -> Iterator[list[Any]]:
    batch: list[Any] = []
    size = 0
    for buffer in buffers:
        for piece in _pieces(buffer.detach() if tensors.is_tensor(buffer) else buffer):
            if batch and size + piece.nbytes > _BATCH:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.nbytes
    yield batch


def _stream(group: Group, buffers: list[Any], donor: int) -> None:
    for batch in _batches(buffers):
        call = communicator_of(group).collective(_VERB, "", None)
        communicator_of(group).run(call, _move(call, batch, donor))


def _blocks_of(batch: list[Any]) -> list[Block]:
    found = [block for block in map(blocks.as_block, batch) if block]
    if len(found) < len(batch):
        raise MeshError("a part of the state is no longer an array")
    return found


def _move(call: Call, batch: list[Any], donor: int) -> Steps[None]:
    """As `broadcast_`, but on the host's links whatever the devices, and whichever buffers are tied."""
    gives, tuning = call.topology.rank == donor, call.scope.tuning
    found = yield from staged(call, _blocks_of, batch, reads=gives)
    arrays = [block.array for block in found]
    nbytes = sum(array.nbytes for array in arrays)
    yield from open_call(call, f"{nbytes} bytes", None)
    if nbytes:
        yield from Executor(call).run(
            rooted.broadcast_schedule(call, donor, nbytes),
            lambda sends: pieces.outgoing(arrays, tuning),
            lambda steps: pieces.incoming(arrays, tuning, steps[0].forward),
        )
    call.complete()
    if not gives and (copies := [(block.origin, block.array) for block in found if block.is_copy]):
        tensors.write_back(copies)
