"""A graph's input, where Ray's examples import it from."""

from obsray.api.dag import DAGInputData, InputAttributeNode, InputNode

__all__ = ["DAGInputData", "InputAttributeNode", "InputNode"]
