"""Python's loops and branches on traced values, as `Loop` and `Cond` nodes. See docs/loops.md.

`syntax.py` turns each block of a function into a closure, and each statement into a call of
`statements.py`. What is known while tracing runs there as Python would run it. Anything else is
traced in a `Scope`, which notes what the block changed and then takes that back.
"""
