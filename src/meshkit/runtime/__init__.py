"""Puts the layers together for one group: joining a job, and the communicator that makes the group's calls."""
