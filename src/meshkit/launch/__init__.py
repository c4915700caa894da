"""Launchers: reading their environments, finding or starting the master, and starting local ranks."""
