"""What elastic_training.py and plain_training.py share: a small transformer that sorts digits, and its data."""

import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

DIGITS, LENGTH, WIDTH = 10, 8, 32
EPOCHS, BATCH = 6, 96
CHECKPOINT = Path("checkpoint.pt")


class Sorter(nn.Module):
    def __init__(self):
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH))
        layers = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True) for _ in range(2)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(WIDTH, DIGITS)

    def forward(self, digits):
        """Returns each place's scores, with the classes on axis 1."""
        return self.head(self.layers(self.digits(digits) + self.places)).transpose(1, 2)


def make_dataset(count, seed):
    digits = torch.randint(DIGITS, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    return TensorDataset(digits, digits.sort().values)


@torch.no_grad()
def count_right(model, dataset, rank, size, device):
    """Returns how many digits of this rank's part of a dataset the model puts in their places."""
    digits, answers = (tensor[rank::size].to(device) for tensor in dataset.tensors)
    model.eval()
    right = (model(digits).argmax(1) == answers).sum()
    model.train()
    return right


def save(state, steps):
    """A process that dies in here leaves the last checkpoint whole."""
    draft = CHECKPOINT.with_suffix(f".{os.getpid()}")
    torch.save({"steps": steps, **{name: part.state_dict() for name, part in state.items()}}, draft)
    draft.replace(CHECKPOINT)


def load(state):
    """Returns the number of steps that have been made."""
    if not CHECKPOINT.exists():
        return 0
    saved = torch.load(CHECKPOINT, map_location="cpu")
    for name, part in state.items():
        part.load_state_dict(saved[name])
    return saved["steps"]
