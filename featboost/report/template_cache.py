"""Caches compiled templates, since compiling takes much longer than rendering."""

import pickle
from contextlib import suppress

from jinja2.bccache import Bucket, FileSystemBytecodeCache

from featboost import __version__
from featboost.system import get_cache_directory


class TemplateCache(FileSystemBytecodeCache):
    """A cache whose failures only cost time: it may be read-only, or hold a truncated entry."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


def open_template_cache() -> TemplateCache | None:
    """Return None if the cache's directory cannot be created."""
    with suppress(OSError):
        return TemplateCache(str(get_cache_directory("templates")), f"{__version__}-%s")
    return None
