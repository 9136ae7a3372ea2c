"""Recording what a computation reads, and what else it depends on or does.

`hooks.recorded` starts a `recorder`, and turns what Python and fsspec report into calls on its
`ReadLog` (`reads`). What they cannot report is judged from the code's text (`reach`) and from the
files that it is given (`names`). `randomness` sees draws, and `loaders` remembers what was read by
code that loads something once and keeps it.
"""
