"""The opening round, and each verb's logic. They know values and schedules, and no master."""
