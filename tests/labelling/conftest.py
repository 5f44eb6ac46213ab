import time
from types import SimpleNamespace

import pytest

from vit_jax.labelling import sheet


@pytest.fixture(autouse=True)
def files_are_saved_at_once(monkeypatch):
    """These tests save a file in one call, so there is no need to wait for the rest of it."""
    monkeypatch.setattr(sheet, "time", SimpleNamespace(time=time.time, sleep=lambda _: None))
