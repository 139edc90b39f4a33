"""What a language model's graph does with its attention mask."""

from ortlab.graph.index import GraphIndex


def hides_tokens(uses: GraphIndex, mask: str = "attention_mask") -> bool:
    """Whether the mask can hide any token. GroupQueryAttention only counts the ones in it."""
    if any(node.op == "GroupQueryAttention" for node in uses.nodes):
        return False
    return any(
        not use.node.op.startswith("Reduce") and use.node.op != "EmbedLayerNormalization"
        for use in uses.of(mask)
    )
