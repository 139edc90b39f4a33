from typing import Any

from ortlab.data.encoder import LABEL_KEYS, Encoder, Feeds


class Signature(Encoder):
    def __init__(self, *arguments: Any, schema: Any = None, **named: Any) -> None:
        super().__init__(*arguments, **named, **({} if schema is None else {"preprocessor": schema}))


__all__ = ["LABEL_KEYS", "Feeds", "Signature"]
