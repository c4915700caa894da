"""Trains a small transformer on torch's DDP, without meshkit. It is here to be compared with elastic_training.py.

    torchrun --nproc-per-node 3 --max-restarts 10 examples/plain_training.py

If a rank is lost, all start again from the last checkpoint. SIGUSR1 is the notice of preemption, on which the job saves
checkpoint.pt and stops. Started again, it goes on from there.
"""

import os
import signal
import threading

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from sorting_transformer import BATCH, EPOCHS, LENGTH, Sorter, count_right, load, make_dataset, save

notice = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: notice.set())

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
dist.init_process_group("nccl" if has_gpu else "gloo", device_id=device if has_gpu else None)

training, validation = make_dataset(4000, seed=0), make_dataset(500, seed=1)
sampler = DistributedSampler(training, shuffle=True)
loader = DataLoader(training, BATCH // dist.get_world_size(), sampler=sampler, num_workers=1)
total = EPOCHS * len(loader)

torch.manual_seed(0)
model = DistributedDataParallel(Sorter().to(device))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=total)
scaler = torch.amp.GradScaler(device.type)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def evaluate_and_save(steps):
    right = count_right(model, validation, dist.get_rank(), dist.get_world_size(), device)
    dist.all_reduce(right)
    if dist.get_rank() == 0:
        save(state, steps)
        print(f"step {steps} of {total}: accuracy {right / len(validation) / LENGTH:.3f}", flush=True)


def batches(start):
    """Yields each step's number and batch. Those of an epoch that was begun are read again, and skipped."""
    for epoch in range(start // len(loader), EPOCHS):
        sampler.set_epoch(epoch)
        yield from (each for each in enumerate(loader, epoch * len(loader)) if each[0] >= start)


for number, batch in batches(load(state)):
    digits, answers = (tensor.to(device) for tensor in batch)
    with torch.autocast(device.type):
        loss = torch.nn.functional.cross_entropy(model(digits), answers)
    scaler.scale(loss).backward()
    dist.all_reduce(must_stop := torch.tensor(int(notice.is_set()), device=device))
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
    if must_stop or (number + 1) % len(loader) == 0:
        evaluate_and_save(number + 1)
    if must_stop:
        break

dist.destroy_process_group()
