"""`ray._raylet`. Hamilton takes `ObjectRef` from here, and Modin calls it by its old name, `ray.ObjectID`."""

from obsray import ObjectRef

ObjectID = ObjectRef

__all__ = ["ObjectID", "ObjectRef"]
