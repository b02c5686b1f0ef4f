"""Types for annotations, where Ray keeps them."""

from obsray.worker.refs import ObjectRef

__all__ = ["ObjectRef"]
