"""The opening round, the operations and the algorithms. They know links and the codec, and no master."""
