"""Launchers: reading their environments, finding or starting the master, and starting local ranks.

`detect` gives a process its `Launch`, from the `sources` that `nesting` chooses among. `locate` then finds its master.
`processes` starts the ranks of `meshkit run` and `spawn`, and `supervisor` decides about them.
"""
