"""The upload page and JSON API. This needs the extra `serve`."""

from featboost.errors import import_extra

for _module in ("starlette", "python_multipart", "uvicorn"):
    import_extra(_module, "serve")

from featboost.serve.access import AccessPolicy  # noqa: E402
from featboost.serve.app import create_app  # noqa: E402
from featboost.serve.server import serve  # noqa: E402

__all__ = ["AccessPolicy", "create_app", "serve"]
