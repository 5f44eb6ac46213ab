"""`label`: a `vit_jax.Labelling` behind HTTP, for the page in `static/label.js`."""

import secrets
import threading
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, Header, HTTPException, Query, Response
from pydantic import BaseModel

import vit_jax
from vit_jax.app.server import new_app

MAX_BYTES = 4 * 2**20  # Room for a request that lists every image's id.
BATCH = 24  # How many images to offer next. The number fills rows of 2, 3, 4, 6, 8 or 12.


class Action(BaseModel):
    """What the user wants, in full, so that the server has nothing to fill in."""

    do: Literal[
        "add_class",
        "rename_class",
        "delete_class",
        "label",
        "unlabel",
        "mark",
        "restore",
        "accept",
        "settle",
    ]
    ids: list[int] = []
    name: str = ""
    to: str = ""  # A class's new name, or the label that settles a finding.
    agree: bool = False


class Background:
    """Computes the features, and then audits, while the page is in use."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.doing = ""
        self.problem = ""
        self._lock = threading.Lock()

    def start(self, *, audit: bool) -> None:
        if self._lock.acquire(blocking=False):
            self.doing = "features"
            self.problem = ""
            threading.Thread(target=self._work, args=(audit,), daemon=True).start()

    def _work(self, audit: bool) -> None:
        try:
            for _ in self.session.compute_features():
                pass
            if audit:
                self.doing = "audit"
                self.session.audit()
        except Exception as error:  # The page shows the error, and labelling by hand goes on.
            self.problem = str(error).encode(errors="replace").decode()
        finally:
            self.doing = ""
            self._lock.release()


def labelling_app(session: Any, out: str, host: str = "127.0.0.1") -> FastAPI:
    app = new_app("label.html", host, MAX_BYTES, openapi_url=None)
    background = Background(session)
    background.start(audit=bool(session.having(status="labelled")))
    # After a restart, an id may mean another image. So each start of the server has a token, and a
    # page must send the token that it was loaded with.
    start = secrets.token_hex(8)

    def require_current(known: str) -> None:
        if known != start:
            raise HTTPException(409, "The label command has been restarted. Reload the page.")

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        summary = session.summary()
        if summary["features"] < summary["images"] and not background.problem:
            background.start(audit=False)  # An edit of the file has brought new images.
        about = {
            "start": start,
            "out": out,
            "doing": background.doing,
            "problem": background.problem,
        }
        return summary | about

    @app.get("/api/view")
    def view(kind: str, name: str = "", like: int = 0) -> Response:
        views = {
            "next": lambda: session.worth_labelling(BATCH),
            "all": session.having,
            "status": lambda: session.having(status=name),
            "class": lambda: session.having(label=name),
            "suggested": lambda: session.suggested(name),
            "like": lambda: session.search(like=like),
            "text": lambda: session.search(text=name),
            "missing": session.missing,
            "unreadable": lambda: sorted(session.unreadable),
        }
        if kind not in views:
            raise HTTPException(404, "There is no such view.")
        return Response(str(views[kind]()), media_type="application/json")

    @app.post("/api/images")
    def images(ids: Annotated[list[int], Body(max_length=2000)]) -> list[dict[str, Any]]:
        return session.images(ids)

    @app.get("/image/{known}/{number}")
    def image(
        known: str, number: int, side: Annotated[int, Query(ge=16, le=2048)] = 256
    ) -> Response:
        require_current(known)
        cached = {"Cache-Control": "private, max-age=3600"}
        return Response(session.thumbnail(number, side), media_type="image/jpeg", headers=cached)

    @app.post("/api/do")
    def do(action: Action, x_start: Annotated[str, Header()]) -> dict[str, Any]:
        """Makes a change, and returns its ticket with the images that it was made to."""
        require_current(x_start)
        ids = action.ids
        if action.do == "accept":  # The page has not shown each image's latest suggestion.
            still_suggested = set(session.suggested(action.name))
            ids = [number for number in ids if number in still_suggested]
        special: dict[str, list[Any]] = {
            "add_class": [action.name],
            "delete_class": [action.name],
            "rename_class": [action.name, action.to],
            "restore": [ids],
            "settle": [next(iter(ids), -1), action.name, action.agree, action.to or None],
        }
        arguments = special.get(action.do, [ids, action.name])
        return {"ticket": getattr(session, action.do)(*arguments), "ids": ids}

    @app.post("/api/undo/{ticket}")
    def undo(ticket: str) -> list[int]:
        return session.undo(ticket)

    @app.post("/api/audit")
    def audit() -> None:
        if background.doing:
            raise vit_jax.InputError("Wait until the features and the last audit are done.")
        background.start(audit=True)

    @app.get("/api/findings")
    def findings() -> list[dict[str, Any]]:
        paths = ("path", "same_as")  # The page needs no paths, and a path may not be valid text.
        return [
            {n: x for n, x in each.items() if n not in paths} for each in session.findings()[:50]
        ]

    return app
