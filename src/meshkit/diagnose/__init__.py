"""Explaining jobs: watching torch's own calls, and the reports that failed jobs leave."""
