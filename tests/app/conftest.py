import contextlib
import threading

import pytest
import requests
import uvicorn

from vit_jax.app.server import listening


class Client(requests.Session):
    def __init__(self, address):
        super().__init__()
        self.address, self.trust_env = address, False

    def request(self, method, url, **options):
        return super().request(method, self.address + url, timeout=60, **options)


@pytest.fixture(scope="module")
def start():
    """Serves an app on loopback until the module's tests end, and gives a client for it."""
    with contextlib.ExitStack() as stack:

        def serve(app):
            listener = stack.enter_context(listening("127.0.0.1", 0))
            server = uvicorn.Server(
                uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
            )
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return stack.enter_context(Client(f"http://127.0.0.1:{listener.getsockname()[1]}"))

        yield serve


@pytest.fixture
def tab(browser):
    """Opens an app's page. A script's error, or a request to anywhere else, fails the test."""
    trouble = []
    with browser.new_context(viewport={"width": 1100, "height": 800}) as context:

        def open_page(address):
            page = context.new_page()
            page.on("pageerror", trouble.append)
            own = (address.partition("#")[0], "data:")
            page.on("request", lambda x: x.url.startswith(own) or trouble.append(x))
            page.goto(address)
            page.wait_for_selector("body[data-ready]")
            return page

        yield open_page
    assert not trouble
