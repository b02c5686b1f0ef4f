"""Each module here has `connect(module)`, which `setup` calls once that library has been imported.

That can be in the middle of the library's other imports, so `connect` and the top of its module touch
nothing but the module that they are given.

They use only the libraries' public names. They cannot simply install a provider or configure structlog:
OpenTelemetry takes one provider for good, `structlog.configure` replaces what was there, and both are the
program's to call.
"""
