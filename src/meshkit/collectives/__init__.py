"""The opening round, plans for small calls, and each verb's steps. They know values and schedules, and no master."""
