"""Types for annotations, where Ray keeps them."""

from obsray.runtime.session.refs import ObjectRef

__all__ = ["ObjectRef"]
