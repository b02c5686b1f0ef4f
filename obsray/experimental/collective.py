"""Groups of actors that send tensors to each other, where Ray keeps them."""

from obsray.api.tensors.collective import *  # noqa: F403
