"""Everything that explains a job without steering it: hangs in torch's own calls, stragglers, traces and reports.

The folders follow where the code runs:

- `sampling` runs in every rank. It measures how long the script waits, and records calls for a trace.
- `torch` runs in a rank that has called `watch()`. It finds out which call of torch.distributed the rank waits in.
- `analysis` runs in the master. It compares what the ranks have sent, and names the rank at fault.

`reports` and `chrome_trace` are the two file formats. The package is not called `watch`, since importing it would then
replace the function `meshkit.watch`.
"""
