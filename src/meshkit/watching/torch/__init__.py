"""`watch()`: the thread in a rank that finds out which call of torch.distributed the script waits in."""
