"""`serve`: a model behind HTTP. Requests are decoded side by side, and run together in batches."""

import asyncio
import base64
import contextlib
import dataclasses
import io
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request
from PIL import Image
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

import vit_jax
from vit_jax.app.server import new_app

MAX_BYTES = 32 * 2**20
MAX_WAITING = 64  # Requests at once, from their first byte to their answer.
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

    def outputs(self, images: Any) -> np.ndarray:
        """Runs many images from another thread, a few at a time, between the requests' batches."""
        rows = np.arange(len(images))
        size = min(self.sizes[-1], 4)
        parts = (images[rows[start : start + size]] for start in rows[::size])
        return np.concatenate([self.thread.submit(self.model.outputs, x).result() for x in parts])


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


_IMAGE = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}
_TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": _IMAGE | {"required": True}}}
_REFUSALS: dict[int | str, Any] = {
    status: {"model": Refusal, "description": why}
    for status, why in {
        400: "The body is no image that can be read.",
        408: f"The body took over {UPLOAD_SECONDS} s to arrive.",
        413: f"The body is over {MAX_BYTES >> 20} MiB.",
        422: "A parameter is not valid.",
        503: f"{MAX_WAITING} requests are waiting already.",
    }.items()
}


def serving_app(model: Any, name: str, host: str = "127.0.0.1") -> FastAPI:
    """Warms the model up, and returns the app that serves it."""
    app = new_app("serve.html", host, MAX_BYTES, title=name, version=vit_jax.__version__)
    batcher = Batcher(model)
    decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    # A segmenter's images are decoded whole, so only a few decoded images may wait at once.
    room_to_decode = asyncio.Semaphore(2 * batcher.sizes[-1])
    admitted = list[Request]()
    explaining = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def image_of(request: Request) -> AsyncIterator[Any]:
        if len(admitted) >= MAX_WAITING:
            raise _busy(f"The queue is full, with {MAX_WAITING} requests.")
        admitted.append(request)
        try:
            body = await _body(request)
            async with room_to_decode:
                yield await asyncio.wrap_future(decoders.submit(model.prepare, body))
        finally:
            admitted[:] = [x for x in admitted if x is not request]

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """Says that the model is ready, and what it is."""
        about = {"model": name, "classes": model.class_names, "segmenter": model.is_segmenter}
        return {"status": "ok", "waiting": len(admitted), "max_bytes": MAX_BYTES} | about

    @app.post("/predict", responses={200: {"model": Prediction}} | _REFUSALS, **_TAKES_AN_IMAGE)
    async def predict(request: Request, top_k: Annotated[int, Query(ge=1)] = 5) -> Any:
        """The body is an image file. A segmenter's `mask` is a PNG of class indices, in base 64."""
        async with image_of(request) as image:
            found = await batcher.predict(image, top_k)
            if model.is_segmenter:
                return found | {"mask": await asyncio.to_thread(_png, found["mask"])}
            return found

    @app.post("/evidence", responses=_REFUSALS, **_TAKES_AN_IMAGE)
    async def evidence(request: Request, label: Annotated[list[str], Query()]) -> dict[str, Any]:
        """Gives each patch's part in each label's score, and the `image` that the model saw.

        Measuring takes some hundred forward passes, so it is done for one request at a time.
        """
        if unknown := [name for name in label if name not in model.class_names]:
            raise vit_jax.InputError(f"The model has no class {unknown[0]!r}.")
        async with image_of(request) as image:
            if explaining.locked():
                raise _busy("Another image's evidence is being measured.")
            async with explaining:
                maps = await asyncio.to_thread(model.evidence, image, batcher.outputs)
        wanted = [maps[model.class_names.index(name)].tolist() for name in label]
        return {"image": _png(model.preprocessing.shown(image)), "evidence": wanted}

    return app


async def _body(request: Request) -> bytes:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the file itself as the body, as curl --data-binary does.")
    try:
        return await asyncio.wait_for(request.body(), UPLOAD_SECONDS)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None


def _busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


def _png(array: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
