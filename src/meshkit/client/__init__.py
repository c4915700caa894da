"""A rank's side of the master: dialling, joining, verdicts and leaving."""
