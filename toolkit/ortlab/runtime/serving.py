from typing import Any

from ortlab.runtime.executable import Executable


def Server(*arguments: Any) -> Executable:
    served = Executable.for_serving(*arguments)
    served.run = served.call  # type: ignore
    return served
