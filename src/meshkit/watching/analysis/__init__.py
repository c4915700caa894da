"""The part of watching that runs in the master: explaining hangs, finding stragglers, traces, and reports."""
