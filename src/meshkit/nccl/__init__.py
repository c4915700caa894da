"""Runs verbs on CUDA tensors through NCCL, and says what is wrong before NCCL can.

A call goes through these modules in turn:

1. `nccl_verbs` gets it from the group, and `nccl_plans` or `exchanges` turns its tensors into NCCL's operations.
2. `agreement` has the ranks choose between NCCL and the host, by the rules in `routing`. On first use it checks them,
   with `rank_info` and `preflight`, and starts a communicator.
3. `nccl_communicator` launches it, in the order that `launch_order` gives and on the stream that `cuda_streams` gives,
   and waits for its end. `nccl_watchdog` aborts it if a peer is lost.

`handle` and `binding` are the interface to libnccl.
"""
