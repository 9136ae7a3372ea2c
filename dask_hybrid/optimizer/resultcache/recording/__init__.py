"""Recording what a computation reads, and whether it depends on chance.

`session.recorded` starts a recording. `hooks` turns what Python does into calls on its `ReadLog`
(`reads`), and `recorder` watches each call of a step: for the files that it is given (`names`),
for reads out of Python's sight (`native`), and for draws (`randomness`). `loaders` remembers what
was read by code that loads something once and keeps it.
"""
