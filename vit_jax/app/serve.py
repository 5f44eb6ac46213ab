"""`serve`: a model behind HTTP. Requests are decoded side by side, and run together in batches."""

import asyncio
import base64
import dataclasses
import functools
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request
from PIL import Image
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.requests import ClientDisconnect

import vit_jax
from vit_jax.app.lanes import Lanes, Queue
from vit_jax.app.server import new_app

MAX_BYTES = 32 * 2**20
MAX_WAITING = 64  # Requests at once, from their first byte to their answer.
MAX_EXPLAINING = 8  # Those of them that ask for evidence.
UPLOAD_SECONDS = 30
BATCH = 16  # The most images in one pass, unless the model has a `batch_size`.
MASKS_BATCH = 4  # The same for a segmenter.


@dataclasses.dataclass(eq=False)
class Waiting:
    """A request whose image is decoded, and waits for the model."""

    image: Any
    top_k: int
    answer: asyncio.Future[dict[str, Any]]


class Batcher:
    """Runs the model on one thread. What arrives during one batch goes into the next.

    A lone request therefore runs at once. A batch's size is a power of two, and each such size is
    compiled before the first request.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.thread = ThreadPoolExecutor(1)
        most = model.batch_size or (MASKS_BATCH if model.is_segmenter else BATCH)
        self.sizes = [2**n for n in range(most.bit_length())]
        self.waiting: list[Waiting] = []
        self.worker: asyncio.Task[None] | None = None
        blank = model.prepare(np.zeros(model.preprocessing.shape, np.uint8))
        for size in self.sizes:
            model.predict_prepared([blank] * size)

    async def predict(self, prepared: Any, top_k: int) -> dict[str, Any]:
        answer = asyncio.get_running_loop().create_future()
        self.waiting.append(Waiting(prepared, top_k, answer))
        if not self.worker or self.worker.done():
            self.worker = asyncio.create_task(self._work())
        return await answer

    async def _work(self) -> None:
        while self.waiting:
            top_k = self.waiting[0].top_k
            alike = [request for request in self.waiting if request.top_k == top_k]
            size = max(size for size in self.sizes if size <= len(alike))
            batch = alike[:size]
            self.waiting = [request for request in self.waiting if request not in batch]
            images = [request.image for request in batch]
            job = asyncio.wrap_future(
                self.thread.submit(self.model.predict_prepared, images, top_k)
            )
            await asyncio.wait([job])
            for row, request in enumerate(batch):
                if request.answer.cancelled():
                    continue
                if error := job.exception():
                    request.answer.set_exception(error)
                else:
                    request.answer.set_result(job.result()[row])

    def outputs(self, images: Any, is_abandoned: Callable[[], bool]) -> np.ndarray:
        """Runs many images from another thread, a few at a time, between the requests' batches."""
        rows = np.arange(len(images))
        size = min(self.sizes[-1], 4)
        outputs = []
        for start in rows[::size]:
            if is_abandoned():
                raise HTTPException(408, "The client has gone.")
            part = images[rows[start : start + size]]
            outputs.append(self.thread.submit(self.model.outputs, part).result())
        return np.concatenate(outputs)


class Prediction(BaseModel, extra="allow"):
    """As `predict --json` gives it. A task that names no classes has fields of its own."""

    labels: list[str] | None = None
    probabilities: list[float] | None = None
    familiarity: float | None = None
    familiar: bool | None = None
    fractions: list[float] | None = None
    mask: str | None = None


class Refusal(BaseModel):
    error: str


_FILE = {"type": "string", "format": "binary"}
_IMAGE = {
    "content": {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}},
    }
}
_TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": _IMAGE | {"required": True}}}
_REFUSALS: dict[int | str, Any] = {
    status: {"model": Refusal, "description": why}
    for status, why in {
        400: "The request's body is not a readable image.",
        408: f"The body took over {UPLOAD_SECONDS} s to arrive.",
        413: f"The body is over {MAX_BYTES >> 20} MiB.",
        422: "A parameter is not valid.",
        503: "Too many requests are waiting already.",
    }.items()
}


def serving_app(model: Any, name: str, host: str = "127.0.0.1") -> FastAPI:
    """Warms the model up, and returns the app that serves it."""
    app = new_app("serve.html", host, MAX_BYTES, title=name, version=vit_jax.__version__)
    batcher = Batcher(model)
    lanes = Lanes(model, most_decoded=2 * batcher.sizes[-1])
    requests = Queue(MAX_WAITING, "requests")
    awaiting_evidence = Queue(MAX_EXPLAINING, "requests for evidence")
    explaining = asyncio.Lock()

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Says that the model is ready, and what it is."""
        about = {"model": name, "classes": model.class_names, "segmenter": model.is_segmenter}
        if model.is_segmenter:
            about["colours"] = model.class_colours
        return {"status": "ok", "waiting": requests.waiting, "max_bytes": MAX_BYTES} | about

    @app.post("/predict", responses={200: {"model": Prediction}} | _REFUSALS, **_TAKES_AN_IMAGE)
    async def predict(request: Request, top_k: Annotated[int, Query(ge=1)] = 5) -> Any:
        """The body is an image file, or a form with one.

        A segmenter's `mask` is a PNG of class indices, in base 64.
        """
        async with requests.place(), lanes.decoded(await _body(request)) as (image, lane):
            if model.is_segmenter and lane is not lanes.small:
                # A large mask takes many passes. Other requests' batches run between them.
                (found,) = await lane.run(model.predict_prepared, [image], top_k)
            else:
                found = await batcher.predict(image, top_k)
            if model.is_segmenter:
                return found | {"mask": await asyncio.to_thread(_png, found["mask"])}
            return found

    @app.post("/evidence", responses=_REFUSALS, **_TAKES_AN_IMAGE)
    async def evidence(request: Request, label: Annotated[list[str], Query()]) -> dict[str, Any]:
        """Gives each patch's part in each label's score, and the `image` that the model saw.

        Measuring takes some hundred forward passes, so it is done for one request at a time, and
        stops if the client leaves.
        """
        if model.is_segmenter:
            raise vit_jax.InputError(
                "Evidence is only for classifiers, and this model is a segmenter. Use its mask."
            )
        if unknown := [name for name in label if name not in model.class_names]:
            raise vit_jax.InputError(f"The model has no class {unknown[0]!r}.")
        async with requests.place(), awaiting_evidence.place():
            async with lanes.decoded(await _body(request)) as (image, _):
                pass  # The lane is free again while the evidence is measured.
            async with explaining:
                # After the body, all that is left to receive is the news that the client has gone.
                leaving = asyncio.ensure_future(request.receive())
                outputs = functools.partial(batcher.outputs, is_abandoned=leaving.done)
                try:
                    maps = await asyncio.to_thread(model.evidence, image, outputs)
                finally:
                    leaving.cancel()
        wanted = [maps[model.class_names.index(name)].tolist() for name in label]
        return {"image": _png(model.preprocessing.shown(image)), "evidence": wanted}

    return app


async def _body(request: Request) -> bytes:
    """Returns the image file, which is the whole body or the one file of a form."""
    is_form = request.headers.get("content-type", "").lower().startswith("multipart/form-data")
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            return await (_file_of_form(request) if is_form else request.body())
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None


async def _file_of_form(request: Request) -> bytes:
    try:
        async with request.form(max_files=1) as form:
            for _, field in form.multi_items():
                if not isinstance(field, str):
                    return await field.read()
    except FormParserError as error:
        raise vit_jax.InputError(f"The form is damaged: {error}.") from error
    raise vit_jax.InputError("The form has no file. Send one, as curl -F file=@cat.jpg does.")


def _png(array: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
