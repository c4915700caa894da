"""Trains a small torch model while its ranks are killed and replaced, and ends where an undisturbed run does.

    meshkit run -n 3 --respawn 3 examples/elastic_training.py

Three times a rank kills itself in the middle of a step, rank 0 among them. Nothing restarts, and no sample is lost.
"""

import os
import signal

import torch

import meshkit

STEPS, BATCH = 300, 96
# By step: the rank that dies, if the job has all three.
DEATHS = {60: 1, 140: 0, 220: 2}


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).double()
    return model, torch.optim.Adam(model.parameters(), 0.01)


def batch(number):
    """It depends on the step's number alone, so every rank can make it, and make it again."""
    return torch.randn(BATCH, 2, generator=torch.Generator().manual_seed(number), dtype=torch.float64)


def loss_of(model, rows):
    return (model(rows) - rows.prod(1, keepdim=True).sin()).square().sum() / BATCH


model, optimizer = make_model()
for step in meshkit.steps({"model": model, "optimizer": optimizer}, total=STEPS, min_size=meshkit.world_size()):
    if step.regrouped and meshkit.rank() == 0:
        print(f"step {step.number}: going on with {meshkit.world_size()} ranks")
    with step:
        optimizer.zero_grad()
        loss_of(model, step.share(batch(step.number))).backward()
        if DEATHS.get(step.number) == meshkit.rank() and meshkit.world_size() == 3 and not step.regrouped:
            os.kill(os.getpid(), signal.SIGKILL)
        meshkit.all_reduce_([parameter.grad for parameter in model.parameters()])
    if step.committed:
        optimizer.step()

meshkit.assert_same(model.state_dict())
if meshkit.rank() == 0:
    twin, optimizer = make_model()
    for number in range(STEPS):
        optimizer.zero_grad()
        loss_of(twin, batch(number)).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    print(f"loss {loss_of(model, batch(STEPS)):.4f}, and the weights are those of one undisturbed process")
