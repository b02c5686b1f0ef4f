"""The decisions of a process that owns tasks and objects. No I/O: see `state.OwnerState` and `effects.Effects`."""
