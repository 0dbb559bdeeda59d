"""The parts of a block, each with its parameters, its initialiser and its function."""
