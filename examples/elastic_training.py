"""Trains a small transformer while ranks are lost and replaced. plain_training.py is its twin on torch's DDP.

    meshkit run -n 3 --respawn 10 examples/elastic_training.py

Kill any rank: nothing restarts, and no sample is lost. SIGUSR1 is the notice of preemption, on which the job saves
checkpoint.pt and stops. Started again, it goes on from there.
"""

import signal
import threading

import torch

import meshkit
from meshkit.compat.torch import DistributedDataParallel, StepLoader

from sorting_transformer import BATCH, EPOCHS, LENGTH, Sorter, count_right, load, make_dataset, save

notice = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: notice.set())

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{meshkit.local_rank()}" if has_gpu else "cpu")

training, validation = make_dataset(4000, seed=0), make_dataset(500, seed=1)
loader = StepLoader(training, BATCH, shuffle=True, num_workers=1)
total = EPOCHS * len(loader)

torch.manual_seed(0)
model = DistributedDataParallel(Sorter().to(device))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total)
scaler = torch.amp.GradScaler(device.type)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def evaluate_and_save(steps):
    right = count_right(model, validation, meshkit.rank(), meshkit.world_size(), device)
    meshkit.all_reduce_(right)
    if meshkit.rank() == 0:
        save(state, steps)
        print(f"step {steps} of {total}: accuracy {right / len(validation) / LENGTH:.3f}", flush=True)


for step in meshkit.steps(state, start=load(state), total=total):
    with step:
        digits, answers = (tensor.to(device) for tensor in loader[step])
        with torch.autocast(device.type):
            loss = torch.nn.functional.cross_entropy(model(digits), answers)
        scaler.scale(loss).backward()
        must_stop = meshkit.all_reduce(int(notice.is_set()))
    if step.committed:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        if must_stop or (step.number + 1) % len(loader) == 0:
            step.retry(evaluate_and_save, step.number + 1)
        if must_stop:
            break
