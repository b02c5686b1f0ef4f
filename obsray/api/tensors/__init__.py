"""Direct transport: a value's tensors stay in the process that made it until a reader pulls them.

The value itself is a small pickle, which travels as any other does, and loading it is what moves the tensors.
It contains a reference that its maker owns, so ordinary reference counting tells the maker when to let go.
"""
