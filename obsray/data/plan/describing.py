"""A plan as a tree of text."""

from obsray.data.blocks import types
from obsray.data.plan import nodes


def tree(node: nodes.Node, details: bool = False, depth: int = 0) -> str:
    """With `details`, each step shows its arguments."""
    facts = ""
    if isinstance(node, nodes.Limit):
        facts = str(node.rows)
    elif isinstance(node, nodes.Input | nodes.Read):
        facts = ", ".join(_of_source(node))
    elif details and isinstance(node, nodes.Map | nodes.AllToAll):
        facts = (node.stage if isinstance(node, nodes.Map) else node.exchange).details()
    text = f"{node.name}({facts})" if facts or not node.inputs else node.name
    line = f"{'   ' * (depth - 1)}+- {text}" if depth else text
    return "\n".join([line, *(tree(upstream, details, depth + 1) for upstream in node.inputs)])


def _of_source(node: nodes.Input | nodes.Read) -> list[str]:
    rows, schema = nodes.known_rows(node), nodes.known_schema(node)
    facts = [] if rows is None else [f"num_rows={rows}"]
    if isinstance(node, nodes.Read) and node.columns is not None:
        facts.append(f"columns={sorted(node.columns)}")
    elif schema:
        facts.append(f"schema={{{', '.join(f'{f.name}: {types.describe(f.type)}' for f in schema)}}}")
    if isinstance(node, nodes.Read) and node.limit is not None:
        facts.append(f"limit={node.limit}")
    if isinstance(node, nodes.Scan):
        facts += [] if node.hints.condition is None else [f"skips by {node.hints.condition!r}"]
        facts += [f"{keys.column} among a join's keys" for keys in node.among]
    return facts
