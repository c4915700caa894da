"""Schedules, the one executor that runs them, and the table that chooses among them."""
