"""Actor classes and handles, where Ray keeps them."""

from obsray.api.actor import ActorClass, ActorClassInheritanceException, exit_actor
from obsray.api.actor_handle import ActorHandle, ActorMethod

__all__ = ["ActorClass", "ActorClassInheritanceException", "ActorHandle", "ActorMethod", "exit_actor"]
