"""Each module here has `connect(module)`, which `setup` calls once that library has been imported.

That can be in the middle of the library's other imports, so `connect` and the top of its module touch
nothing but the module that they are given.
"""
