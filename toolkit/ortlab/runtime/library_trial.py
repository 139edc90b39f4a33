"""Tries op libraries. Run as a script in a child process, because a library can crash whoever loads it.

library_trial.py list VERSION PATH  prints the library's operators by domain, as JSON
library_trial.py load PATH...       loads them together into the runtime
"""

import ctypes
import json
import sys
from typing import Any

# Places in the runtime's C API table, and in its record of an operator. Both only ever grow at the end.
_CREATE_DOMAIN, _ADD_TO_DOMAIN, _TABLE_SIZE, _GET_NAME = 26, 27, 1024, 2
_POINTER = ctypes.c_void_p
MARK = "ortlab-result:"


def report(**result: Any) -> None:
    print(f"\n{MARK}{json.dumps(result)}", flush=True)


def list_operators(runtime: str, path: str) -> None:
    """The runtime cannot list custom operators, so the library registers with a stand-in for its API."""
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        return report(fault="unloadable", detail=str(error))
    if not hasattr(library, "RegisterCustomOps"):
        return report(fault="no entry point")
    newest, versions = int(runtime.split(".")[1]), [0]
    domains: list[tuple[str, list[str]]] = []

    @ctypes.CFUNCTYPE(_POINTER, ctypes.c_char_p, ctypes.POINTER(_POINTER))
    def create_domain(name: bytes, handle: Any) -> None:
        domains.append((name.decode(), []))
        handle[0] = len(domains)

    @ctypes.CFUNCTYPE(_POINTER, _POINTER, _POINTER)
    def add_to_domain(handle: int, operator: int) -> None:
        versions.append(ctypes.cast(operator, ctypes.POINTER(ctypes.c_uint32))[0])
        get_name = ctypes.cast(operator, ctypes.POINTER(_POINTER))[_GET_NAME]
        domains[handle - 1][1].append(
            ctypes.CFUNCTYPE(ctypes.c_char_p, _POINTER)(get_name)(operator).decode()
        )

    succeed = ctypes.CFUNCTYPE(_POINTER)(lambda: None)
    table = (_POINTER * _TABLE_SIZE)(*[ctypes.cast(succeed, _POINTER)] * _TABLE_SIZE)
    table[_CREATE_DOMAIN], table[_ADD_TO_DOMAIN] = (
        ctypes.cast(each, _POINTER) for each in (create_domain, add_to_domain)
    )

    @ctypes.CFUNCTYPE(_POINTER, ctypes.c_uint32)
    def get_api(version: int) -> int | None:
        if version > newest:
            report(fault="newer", detail=version)  # It stands unless the library settles for an older one.
            return None
        report()
        return ctypes.addressof(table)

    version = ctypes.create_string_buffer(runtime.encode())
    get_version = ctypes.CFUNCTYPE(_POINTER)(lambda: ctypes.addressof(version))
    base = (_POINTER * 2)(ctypes.cast(get_api, _POINTER), ctypes.cast(get_version, _POINTER))
    library.RegisterCustomOps(ctypes.create_string_buffer(8), base)
    if max(versions) > newest:  # The runtime itself would notice only when a graph uses the operator.
        report(fault="newer", detail=max(versions))
    elif domains:
        report(
            operators={
                name: sorted({op for other, ops in domains if other == name for op in ops})
                for name, _ in domains
            }
        )


def load(paths: list[str]) -> None:
    sys.modules["onnxruntime.training"] = None  # type: ignore[assignment]  # It would import torch.
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float x) => (float y) { y = Neg(x) }'
    )
    try:
        options = onnxruntime.SessionOptions()
        for path in paths:
            options.register_custom_ops_library(path)
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        return report(fault="refused", detail=str(error))
    report(loaded=True)


if __name__ == "__main__":
    if sys.argv[1] == "list":
        list_operators(*sys.argv[2:])
    else:
        load(sys.argv[2:])
