"""Sends a job's state from one rank, the *donor*, to the others in a group.

The donor first broadcasts a *manifest*, which has the state's skeleton and a table of its buffers. The buffers then go
straight from the donor's memory into the receivers' own.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, MutableMapping
from typing import Any, NamedTuple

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

# So much is copied from or to a GPU at once, and so that is the most further memory that a donor needs.
_BATCH_BYTES = 32 << 20
_PIECE_BYTES = 8 << 20
_VERB = "state transfer"
# The start of the paths of what `torch_state` describes. No path in the state begins so.
_EXTRAS = "torch"


class _BufferEntry(NamedTuple):
    """A row of the manifest's table. It travels as a plain tuple."""

    path: str
    # Its `Spec`, as a tuple.
    spec: tuple[Any, ...]
    # The path of the first buffer that has the same memory, which may be its own.
    first: str
    is_on_gpu: bool
    is_slice: bool


def check(state: State) -> None:
    """Raises ConfigError for a state that could not be filled in place, or that no rank has the whole of."""

    def refuse_objects(path: str, leaf: Any) -> None:
        # Such an object inside a container would be replaced, and the script would go on with its old one.
        if _has_state_dict(leaf):
            raise ConfigError(f"state{printable(path, 200)} has a state_dict(), and so needs a key of its own")

    others = {key: thing for key, thing in state.items() if not _has_state_dict(thing)}
    rebuilt(others, "", refuse_objects, every_leaf=True)
    torch_state.check(state)


def send(group: Group, state: State, attributes: ModuleAttributes) -> str:
    """Sends the state to all other ranks of a group. Returns why it cannot be sent, or an empty string.

    To raise that error instead would cost the job one donor after another.
    """
    buffers: dict[str, Any] = {}
    generator_states: dict[str, Any] = {}

    def set_aside(path: str, leaf: Any) -> Any:
        if pytree.is_plain_buffer(leaf):
            buffers[path] = leaf
            return None
        if data := generators.as_data(leaf):
            generator_states[path] = data
            return None
        return leaf

    try:
        skeleton = rebuilt(_with_state_dicts(state), "", set_aside, every_leaf=True)
        torch_state.check(state)
        extras = rebuilt(
            torch_state.describe(state) | {"attributes": attributes.changes()}, _EXTRAS, buffers.__setitem__
        )
    except Exception as error:
        interrupts.reraise_interrupt(error)
        return str(_broadcast_manifest(group, f"cannot read the state: {describe_exception(error)}", group.rank()))
    firsts: dict[Hashable, str] = {}
    table = []
    for path, buffer in buffers.items():
        first = firsts.setdefault(_memory_key(buffer), path)
        entry = _BufferEntry(path, tuple(_spec(buffer)), first, tensors.is_on_gpu(buffer), _is_slice(buffer))
        table.append(tuple(entry))
    objects = [key for key, thing in state.items() if _has_state_dict(thing)]
    ties = ties_in(_without(state, objects))
    manifest = _broadcast_manifest(group, (skeleton, extras, generator_states, table, objects, ties), group.rank())
    if isinstance(manifest, str):
        return manifest
    _broadcast_buffers(group, list(buffers.values()), group.rank())
    return ""


def receive(group: Group, state: State, attributes: ModuleAttributes, donor: int) -> str:
    """Fills this rank's state with the donor's. Returns why that does not fit, or an empty string."""
    manifest = _broadcast_manifest(group, None, donor)
    if isinstance(manifest, str):
        return f"the job's state did not arrive, because the rank that has it {printable(manifest, 1000)}"
    skeleton, extras, generator_states, table, objects, ties = manifest
    torch_state.set_modes(state, extras["modes"])
    own: dict[str, Any] = {}
    rebuilt(_with_state_dicts(state), "", own.__setitem__)
    own_extras = torch_state.describe(state)
    rebuilt(own_extras, _EXTRAS, own.__setitem__)
    targets = _targets([_BufferEntry(*entry) for entry in table], own)
    _broadcast_buffers(group, list(targets.values()), donor)
    targets |= {path: generators.from_data(*data) for path, data in generator_states.items()}
    arrived = rebuilt(skeleton, "", targets.get, every_leaf=True)
    extras = rebuilt(extras, _EXTRAS, targets.get, every_leaf=True)
    attributes.apply(extras["attributes"])
    return _load(state, arrived, objects, ties) or torch_state.apply(state, extras, own_extras["ties"])


def _has_state_dict(thing: object) -> bool:
    return containers.has_state_dict(thing, loads=True)


def _with_state_dicts(state: State) -> dict[Any, Any]:
    """Returns the state with each object that has a state_dict() replaced by that."""
    return {key: thing.state_dict() if _has_state_dict(thing) else thing for key, thing in state.items()}


def _without(state: State, keys: list[Any]) -> dict[Any, Any]:
    """Returns the state with None under these keys. The keys themselves stay, since a path may count them."""
    return {key: None if key in keys else thing for key, thing in state.items()}


def _load(state: State, arrived: dict[Any, Any], objects: list[Any], ties: dict[str, str]) -> str:
    """Puts what has arrived into the state. Returns why it cannot, or an empty string.

    The loop may have added keys. Only those of `objects`, which have a state_dict(), cannot be made here.
    """
    odd_keys = (state.keys() - arrived.keys()) | (set(objects) - state.keys())
    if odd_keys:
        odd = printable(", ".join(sorted(map(repr, odd_keys))), 200)
        return f"the state has other keys than the job's: {odd}. Put them in before the loop, and remove none"
    homes = homes_for(_without(arrived, objects), dict(state), ties)
    for key, path, value in children_of(arrived, ""):
        own = state.get(key)
        heading = f"state[{printable(repr(key), 100)}]"
        if _has_state_dict(own):
            try:
                state[key].load_state_dict(value)
            except Exception as error:
                interrupts.reraise_interrupt(error)
                return f"{heading} cannot load the job's state: {describe_exception(error)}"
        elif key in objects:
            hint = "Make it before the loop, or keep a copy of its state_dict() instead"
            return f"{heading} is an object with a state_dict() in the job, and none here to load that into. {hint}"
        elif pytree.is_plain_buffer(own) and not (pytree.is_plain_buffer(value) and _spec(own) == _spec(value)):
            hint = "An array is filled in place, so start one whose shape or dtype changes as None"
            return f"{heading} is {pytree.describe(own)}, and the job's is {pytree.describe(value)}. {hint}"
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


def _memory_key(buffer: Any) -> Hashable:
    """Returns a key that is equal for buffers that are the same view of the same memory."""
    if tensors.is_tensor(buffer):
        return buffer.device, buffer.data_ptr(), buffer.stride(), str(_spec(buffer))
    return buffer.ctypes.data, buffer.strides, str(_spec(buffer))


def _targets(table: list[_BufferEntry], own: dict[str, Any]) -> dict[str, Any]:
    """Returns by path the buffer to receive into: this rank's own if it will do, else a tied one, else a new one."""
    targets: dict[str, Any] = {}
    # By the first path of each of the donor's buffers, a target for it.
    shared: dict[str, Any] = {}
    # By the memory of each of this rank's buffers, the first path of the donor's buffer that it holds.
    holds: dict[Hashable, str] = {}
    for entry in table:
        spec = blocks.read_spec(entry.spec)
        buffer = own.get(entry.path)
        if buffer is None or str(_spec(buffer)) != str(spec) or not _is_writable(buffer):
            continue
        # A slice that the job has replaced, such as first centres taken from the data, must not be written to.
        if _is_slice(buffer) and not entry.is_slice:
            continue
        # Memory that is one here and two on the donor cannot hold both.
        if not spec.nbytes or holds.setdefault(_memory_key(buffer), entry.first) == entry.first:
            targets[entry.path] = buffer
            shared.setdefault(entry.first, buffer)
    gpu = next((buffer.device for buffer in own.values() if tensors.is_on_gpu(buffer)), "cuda")
    for entry in table:
        if entry.first not in shared:
            shared[entry.first] = _allocate(blocks.read_spec(entry.spec), gpu if entry.is_on_gpu else None)
    return {entry.path: targets.get(entry.path, shared[entry.first]) for entry in table}


def _is_slice(buffer: Any) -> bool:
    """Returns whether a buffer is a view of a larger array."""
    whole = buffer._base if tensors.is_tensor(buffer) else buffer.base
    return pytree.is_plain_buffer(whole) and bool(whole.nbytes > buffer.nbytes)


def _is_writable(buffer: Any) -> bool:
    return (tensors.is_tensor(buffer) or buffer.flags.writeable) and not aliasing.overlaps_itself(buffer)


def _allocate(spec: Spec, gpu: object = None) -> Any:
    if gpu is not None and tensors.torch().cuda.is_available():
        return tensors.torch().empty(spec.shape, dtype=tensors.dtype_named(spec.dtype), device=gpu)
    return blocks.allocate(spec).origin


# ---- On the links ----


def _broadcast_manifest(group: Group, value: Any, donor: int) -> Any:
    """Broadcasts the donor's value, and returns it. If the donor cannot send it, all get a string that says why.

    A receiver that cannot rebuild the value raises. To the other ranks, that is a loss.
    """
    call = communicator_of(group).collective(_VERB, "", None)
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
        # The path's first step leads from the manifest to the state's skeleton.
        own = Outgoing(call, f"cannot send state{printable(''.join(error.path[1:]), 200)}: {error.reason}", inline)
    return (yield from rooted.broadcast_encoded(call, own, donor, graphs.as_pickled))


def _pieces(buffer: Any) -> Iterator[Any]:
    """Yields views of a buffer of at most `_PIECE_BYTES`. It cuts by the shape alone, so that all ranks cut alike."""
    nbytes = _spec(buffer).nbytes
    if nbytes <= _PIECE_BYTES or not buffer.ndim:
        yield buffer
        return
    rows = _PIECE_BYTES * len(buffer) // nbytes
    if rows == 0:
        for row in range(len(buffer)):
            yield from _pieces(buffer[row, ...])
    else:
        yield from (buffer[start : start + rows] for start in range(0, len(buffer), rows))


def _batches(buffers: list[Any]) -> Iterator[list[Any]]:
    """Yields the buffers' pieces in lists of at most `_BATCH_BYTES`."""
    batch: list[Any] = []
    size = 0
    for buffer in buffers:
        for piece in _pieces(buffer.detach() if tensors.is_tensor(buffer) else buffer):
            if batch and size + piece.nbytes > _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
            batch.append(piece)
            size += piece.nbytes
    yield batch


def _broadcast_buffers(group: Group, buffers: list[Any], donor: int) -> None:
    for batch in _batches(buffers):
        call = communicator_of(group).collective(_VERB, "", None)
        communicator_of(group).run(call, _move(call, batch, donor))


def _blocks_of(batch: list[Any]) -> list[Block]:
    found = [block for block in map(blocks.as_block, batch) if block]
    if len(found) < len(batch):
        raise MeshError("a part of the state is no longer an array")
    return found


def _move(call: Call, batch: list[Any], donor: int) -> Steps[None]:
    """Broadcasts one batch in place. Unlike `broadcast_` it never uses NCCL, and allows any ties."""
    is_donor = call.topology.rank == donor
    tuning = call.scope.tuning
    found = yield from staged(call, _blocks_of, batch, reads=is_donor)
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
    copies = [(block.origin, block.array) for block in found if block.is_copy]
    if copies and not is_donor:
        tensors.write_back(copies)
