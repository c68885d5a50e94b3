"""The routes. The pages are the same for every model, so only the API needs the token."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from featboost.config import ServeOptions
from featboost.errors import FeatboostError
from featboost.flags import format_as_flags
from featboost.model import Model
from featboost.report.templates import render_template
from featboost.serve.access import AccessPolicy
from featboost.serve.openapi import build_openapi
from featboost.serve.schemas import Refusal
from featboost.serve.service import PredictionJob, describe_model
from featboost.serve.uploads import read_upload
from featboost.system import resolve_thread_count

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_DEFAULT_MAX_UPLOAD_MB = ServeOptions().max_upload


def create_app(
    model: Model, access: AccessPolicy, max_upload_mb: float = _DEFAULT_MAX_UPLOAD_MB
) -> Starlette:
    """Return the ASGI application that serves `model`."""
    model_info = describe_model(model, int(max_upload_mb * 1e6))
    # More threads than cores would only hold more decoded images at once.
    thread_count = resolve_thread_count(model.threads)
    workers = ThreadPoolExecutor(thread_count)
    coordinators = ThreadPoolExecutor(thread_count)

    async def predict(request: Request) -> Response:
        access.check_host(request.headers)
        access.check_caller(request.headers)
        include_images = _parse_boolean_query(request, "pictures")
        explain = _parse_boolean_query(request, "explain")
        times = request.query_params.get("times")
        upload = await read_upload(request, model_info.max_upload_bytes, model_info.max_files)
        job = PredictionJob(model, model_info.model_id, upload, include_images, explain, times)
        # A worker that waited for other workers could deadlock, so a coordinator waits instead.
        if len(upload.names) == 1:
            future = workers.submit(job.run, map)
        else:
            future = coordinators.submit(job.run, workers.map)
        try:
            return _make_json_response(await asyncio.wrap_future(future))
        except FeatboostError as error:
            raise HTTPException(422, str(error)) from error

    def make_route(
        path: str, content: str | bytes, media_type: str, is_private: bool = False
    ) -> Route:
        async def send_content(request: Request) -> Response:
            access.check_host(request.headers)
            if is_private:
                access.check_caller(request.headers)
            return Response(content, headers=_HEADERS, media_type=media_type)

        return Route(path, send_content)

    openapi = build_openapi(needs_token=access.token is not None)
    routes = [
        make_route("/", render_template("serve/upload.html", title="Predict"), "text/html"),
        make_route(
            "/docs", render_template("serve/api.html", title="API", api=openapi), "text/html"
        ),
        make_route("/openapi.json", msgspec.json.encode(openapi), "application/json"),
        make_route("/api/model", msgspec.json.encode(model_info), "application/json", True),
        Route("/api/predict", predict, methods=["POST"]),
    ]
    for script in Path(__file__).parent.glob("*.js"):
        routes.append(make_route(f"/{script.name}", script.read_bytes(), "text/javascript"))
    app = Starlette(routes=routes, exception_handlers={HTTPException: _handle_http_error})
    # A redirect would be built from a Host header that no route has checked.
    app.router.redirect_slashes = False
    return app


def _parse_boolean_query(request: Request, name: str) -> bool:
    try:
        return msgspec.convert(request.query_params.get(name, False), bool, strict=False)
    except msgspec.ValidationError:
        raise HTTPException(400, f"'{name}' must be true or false.") from None


def _make_json_response(
    body: msgspec.Struct, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    content = msgspec.json.encode(body)
    return Response(content, status, {**_HEADERS, **(headers or {})}, "application/json")


async def _handle_http_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    body = Refusal(format_as_flags(error.detail))
    return _make_json_response(body, error.status_code, error.headers)
