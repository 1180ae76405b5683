"""One module per command, with its help line as its docstring.

Each has `add_arguments(parser)` and `run(**arguments)`. They import the engine inside `run`, so
that --help does not wait for torch.
"""
