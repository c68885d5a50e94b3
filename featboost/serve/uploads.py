"""Reads an upload into memory, within limits."""

import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from featboost.errors import Option

MAX_FILES = 64
MAX_BAG_FILES = 10_000
_MAX_FIELDS = 1000
_USAGE_HINT = "Send images as multipart/form-data, as in: curl -F files=@image.png URL"
# Browsers and curl percent-encode only these characters of a file name: a quote and line breaks.
_ESCAPE_PATTERN = re.compile("%22|%0D|%0A")


@dataclass(frozen=True)
class Upload:
    """One request's files, and its text fields other than `names`."""

    names: list[str]
    contents: list[bytes]
    fields: dict[str, str]


async def read_upload(request: Request, max_bytes: int, max_files: int) -> Upload:
    size_error = HTTPException(
        413,
        f"The upload is larger than the limit of {max_bytes / 1e6:g} MB. Send less at a time, "
        f"start the server with a higher {Option('max_upload')}, or use `featboost predict`.",
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise size_error
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _USAGE_HINT)

    async def stream_within_limit() -> AsyncGenerator[bytes]:
        byte_count = 0
        async for chunk in request.stream():
            byte_count += len(chunk)
            if byte_count > max_bytes:
                raise size_error
            yield chunk

    parser = MultiPartParser(
        request.headers,
        stream_within_limit(),
        max_files=max_files,
        max_fields=_MAX_FIELDS,
        max_part_size=max_bytes,
    )
    # The parser spools a larger file to disk, and no file can be larger than this.
    parser.spool_max_size = max_bytes
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError, ClientDisconnect) as error:
        cause = str(error).rstrip(".")
        raise HTTPException(400, f"The upload cannot be read: {cause}. {_USAGE_HINT}") from error
    files = []
    fields: dict[str, str] = {}
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            files.append(value)
        elif fields.setdefault(name, value) != value:
            await form.close()
            raise HTTPException(400, f"The field '{name}' has two values. Send it once.")
    contents = [await file.read() for file in files]
    await form.close()
    if not files:
        raise HTTPException(400, f"The request has no complete file. {_USAGE_HINT}")
    return Upload(_get_file_names(files, fields.pop("names", None)), contents, fields)


def _get_file_names(files: list[UploadFile], names_json: str | None) -> list[str]:
    """A form cannot distinguish a quote from a literal %22, so `names_json` takes precedence."""
    if names_json is None:
        names = (file.filename or "upload" for file in files)
        return [_ESCAPE_PATTERN.sub(lambda match: unquote(match[0]), name) for name in names]
    names_error = HTTPException(400, "'names' must be a JSON list of one name for each file.")
    try:
        exact_names = msgspec.json.decode(names_json, type=list[str])
    except msgspec.DecodeError:
        raise names_error from None
    if len(exact_names) != len(files) or not all(exact_names):
        raise names_error
    return exact_names
