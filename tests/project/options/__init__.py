"""What becomes of each option of Ray's API, by package. `test_options.py` checks these lists.

Each module has four tables. A key is a path without `obsray.`, in which `*` matches anything. In the first
three, a value is option names with spaces between them.

- `INTERNAL`: options that are accepted and never read, because they only tune Ray's internals.
- `WORKS`: options that work, where they arrive through `**options`, so that the signature does not show it.
- `REFUSED`: options that arrive through `**options`, or that the signature names, and raise an error.
  A `*` stands for all of Ray's that are in no other table.
- `CALLS`: for each function with `**options` or a refused option, a function that calls it with the options
  given. It gets the function or class as its first argument, and runs in a scratch folder with no cluster.
  It is `None` where any keyword is the user's own. Each option is given as `True`, or as the module's `VALUE`.

An option that a signature without `**options` lacks needs no entry: Python's `TypeError` names it.
"""
