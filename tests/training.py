"""A job in exact arithmetic, whose result shows any sample that was lost, repeated or taken in the wrong step."""

import os
import socket
import struct

import numpy as np

import meshkit

BATCH, PRIME = 11, 2**31 - 1


def fresh_state(width=8, salt=0):
    return {"weights": np.arange(width) + salt, "seen": 0}


def gradient(weights, samples):
    return sum(((weights * (sample + 3) + sample) % PRIME for sample in samples), np.zeros_like(weights))


def batch(number):
    return range(number * BATCH, (number + 1) * BATCH)


def apply(state, total):
    state["weights"][:] = (state["weights"] * 31 + total) % PRIME
    state["seen"] += BATCH


def undisturbed(total, width=8):
    state = fresh_state(width)
    for number in range(total):
        apply(state, gradient(state["weights"], batch(number)))
    return result(state)


def result(state):
    return state["weights"][:8].tolist(), int(state["weights"].sum()), state["seen"]


def train(total, inside=lambda step: None, after=lambda step: None, width=8, salt=0, **options):
    """Returns the result, and for each try: its number, its size, whether it regrouped, and whether it committed."""
    state, tries = fresh_state(width, salt), []
    for step in meshkit.steps(state, total=total, **options):
        size = meshkit.world_size()
        with step:
            if step.regrouped:
                meshkit.assert_same(state)
            inside(step)
            summed = meshkit.all_reduce_(gradient(state["weights"], step.share(batch(step.number))))
        if step.committed:
            apply(state, summed)
        tries.append((step.number, size, step.regrouped, step.committed))
        after(step)
    return result(state), tries


def reset_links():
    """Resets the TCP links on which this rank receives, as a middlebox does. Returns whether there were any."""
    links = meshkit.init()._communicator.scope.channel.receivers.values()
    links = [link for link in links if link.transport == "tcp"]
    for link in links:
        link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with socket.socket() as unconnected:  # the descriptor stays taken, since the link will close it
            os.dup2(unconnected.fileno(), link.descriptor)
    return bool(links)
