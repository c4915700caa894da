"""Hands CUDA tensors to NCCL, and says what is wrong before NCCL can."""
