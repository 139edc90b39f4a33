"""Notes that are kept in a model's own metadata, and so survive every copy and save of its graph."""

from onnx import ModelProto


def read(model: ModelProto, key: str) -> str:
    return next((str(entry.value) for entry in model.metadata_props if entry.key == key), "")


def write(model: ModelProto, key: str, value: str) -> None:
    """An empty `value` removes the note."""
    for at in reversed(range(len(model.metadata_props))):
        if model.metadata_props[at].key == key:
            del model.metadata_props[at]
    if value:
        model.metadata_props.add(key=key, value=value)
