"""What the snapshot of `steps()` costs a healthy step of a small transformer with Adam, in one process.

    python benchmarks/rollback.py

It is timed between real forward and backward passes, so the caches are as cold as in training.
"""

import statistics
import time

import torch

from meshkit.elastic.rollback import Rollback

STEPS, WARM_UP = 50, 12
STYLES = ("zero_grad() behind the commit", "zero_grad() at the top of the block", "accumulation over two steps")


def measure(style):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    rollback = Rollback({"model": model, "optimizer": optimizer, "scheduler": scheduler}, 0)
    rows, costs, steps = torch.randn(2, 32, 256), [], []
    for number in range(STEPS):
        start = time.thread_time()
        rollback.begin_block(number, (0, 1))
        begun = time.thread_time()
        if style == STYLES[1]:
            optimizer.zero_grad()
        model(rows).square().mean().backward()
        ended = time.thread_time()
        rollback.finish_block()
        rollback.keep()
        costs.append(begun - start + time.thread_time() - ended)
        if style != STYLES[2] or number % 2:
            optimizer.step()
            scheduler.step()
            if style != STYLES[1]:
                optimizer.zero_grad()
        steps.append(time.thread_time() - start)
    cost, step = (1000 * statistics.mean(times[WARM_UP:]) for times in (costs, steps))
    print(
        f"{style}: {cost:.2f} ms of {step:.0f} ms ({cost / step:.1%}), and {1000 * costs[0]:.0f} ms in the first step"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for style in STYLES:
        measure(style)
