from typing import Any

from ortlab.data.encoder import LABEL_KEYS, Encoder, Feeds


class Signature(Encoder):
    def __init__(self, *arguments: Any, schema: Any = None, **named: Any) -> None:
        super().__init__(*arguments, **named, **({} if schema is None else {"preprocessor": schema}))

    @staticmethod
    def of(model: Any) -> Encoder:
        import importlib

        return importlib.import_module("ortlab.inference.forward").encoder_for(model)  # type: ignore[no-any-return]


__all__ = ["LABEL_KEYS", "Feeds", "Signature"]
