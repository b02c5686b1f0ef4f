"""Graphs of calls, where Ray keeps them."""

from obsray.api.dag import (
    ClassMethodNode,
    ClassNode,
    CompiledDAG,
    DAGInputData,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
)

__all__ = [
    "ClassMethodNode", "ClassNode", "CompiledDAG", "DAGInputData", "DAGNode", "FunctionNode", "InputAttributeNode",
    "InputNode", "MultiOutputNode",
]  # fmt: skip
