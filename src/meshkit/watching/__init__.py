"""Explaining jobs: watching torch's own calls, and the reports that failed jobs leave.

The package is not called `watch`, since importing it would then replace the function `meshkit.watch`.
"""
