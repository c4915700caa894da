"""A group's calls: what each is, the order they run in, and what a failure does to the group."""
