"""The .pt files in which CLAM and TRIDENT store one array."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featboost.errors import import_extra
from featboost.store.card import Features

_NUMERIC_TYPE_CODES = np.typecodes["AllInteger"] + np.typecodes["Float"]


def load_torch_arrays(path: Path, keys: Collection[str]) -> dict[str, NDArray[np.generic]]:
    """Return the entries of a .pt file that `keys` names; a bare array has the key "features".

    Only tensors and numeric NumPy arrays are unpickled.
    """
    torch = import_extra("torch", "timm")
    reconstruct_array = np.empty(0).__reduce__()[0]
    allowed_globals = [
        np.ndarray,
        np.dtype,
        reconstruct_array,
        (reconstruct_array, "numpy.core.multiarray._reconstruct"),  # As NumPy 1 pickled it.
        *{type(np.dtype(code)) for code in _NUMERIC_TYPE_CODES},
    ]
    with torch.serialization.safe_globals(allowed_globals):
        content = torch.load(path, "cpu", weights_only=True)
    entries = content if isinstance(content, Mapping) else {"features": content}
    return {
        # NumPy has no bfloat16, and float32 holds it exactly.
        key: value.detach().float().numpy() if torch.is_tensor(value) else np.asarray(value)
        for key, value in entries.items()
        if key in keys
    }


def write_torch_tensor(path: Path, features: Features) -> None:
    """Write `features` as `torch.save` writes a float32 tensor.

    torch is an optional dependency that takes seconds to import, and the default export layout
    needs this format.
    """
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", _serialize_tensor_header(*features.shape))
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/data/0", np.ascontiguousarray(features, "<f4").data.cast("B"))
        archive.writestr("archive/version", "3\n")


def _serialize_tensor_header(row_count: int, column_count: int) -> bytes:
    """Pickle `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`."""

    def encode_value(value: object) -> bytes:
        return pickle.dumps(value, protocol=2)[2:-1]  # Without the PROTO and STOP opcodes.

    def encode_tuple(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    storage_id = encode_tuple(
        encode_value("storage"),
        pickle.GLOBAL + b"torch\nFloatStorage\n",
        *map(encode_value, ("0", "cpu", row_count * column_count)),
    )
    arguments = encode_tuple(
        storage_id + pickle.BINPERSID,
        *map(encode_value, (0, (row_count, column_count), (column_count, 1), False, {})),
    )
    function = pickle.GLOBAL + b"torch._utils\n_rebuild_tensor_v2\n"
    return pickle.PROTO + b"\x02" + function + arguments + pickle.REDUCE + pickle.STOP
