"""The process that meshkit is a guest in: its exits, forks, signal handlers and stacks."""
