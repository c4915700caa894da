"""A group's calls: what each is, which thread drives it and when, and what its failure does to the group."""
