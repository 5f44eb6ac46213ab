"""TFDS's real CIFAR-10 builder, on a tiny archive that is served from loopback."""

import dataclasses
import hashlib
import http.server
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import assert_equal, tiny_config
from vit_jax.data.sources import tfds_download
from vit_jax.data.sources.tfds import image_and_label, open_tfds
from vit_jax.messages import InputError
from vit_jax.training.build import prepare

PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(60, dtype=np.uint8) % 10
CLASSES = [f"class {n}" for n in range(10)]


def cifar_archive():
    records = np.column_stack([LABELS, PIXELS.transpose(0, 3, 1, 2).reshape(60, -1)])
    names = [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]
    files = {name: part.tobytes() for name, part in zip(names, np.split(records, 6), strict=True)}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in (files | {"batches.meta.txt": "\n".join(CLASSES).encode()}).items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


ARCHIVE = cifar_archive()


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.starts.append(start)
        fault = self.server.faults.pop(0) if self.server.faults else None
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(ARCHIVE) - start))
        self.end_headers()
        self.wfile.write(ARCHIVE[start : start + 70_000 if fault else None])
        if fault == "stall":
            self.server.done.wait(10)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Stands in for the dataset's own host, in the builder and in TFDS's record of checksums."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host)
    server.starts, server.faults, server.done = [], [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/cifar-10-binary.tar.gz"
    tfds = tfds_download.import_tfds()
    builder = tfds.builder_cls("cifar10")
    info = tfds.download.checksums.UrlInfo(
        tfds.core.utils.Size(len(ARCHIVE)), hashlib.sha256(ARCHIVE).hexdigest(), url.split("/")[-1]
    )
    layout = builder._cifar_info.fget(builder)._replace(url=url)
    monkeypatch.setattr(builder, "_cifar_info", layout)
    monkeypatch.setattr(builder, "url_infos", {url: info}, raising=False)
    monkeypatch.setattr(tfds_download, "STALL_SECONDS", 0.5)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()


def assert_is_the_archive(source):
    assert source["train"].class_names == CLASSES
    for name, rows in (("train", slice(50)), ("test", slice(50, 60))):
        split = source[name]
        read = zip(split.labels, (split.read(n).tobytes() for n in split.ids), strict=True)
        assert sorted(read) == sorted(zip(LABELS[rows], map(bytes, PIXELS[rows]), strict=True))


@pytest.mark.slow
def test_a_stall_and_a_cut_name_the_ways_round_and_the_next_try_goes_on(host, capsys):
    host.faults += ["stall", "cut"]
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)data\.archive.*downloads/manual.*quickstart"):
            open_tfds("cifar10")
    assert_is_the_archive(open_tfds("cifar10"))
    assert_is_the_archive(open_tfds("cifar10"))
    assert host.starts == sorted(set(host.starts))
    assert len(host.starts) == 3
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_two_first_runs_at_once_download_once(host):
    with ThreadPoolExecutor(2) as pool:
        for source in pool.map(open_tfds, ["cifar10"] * 2):
            assert_is_the_archive(source)
    assert host.starts == [0]


def test_features_are_checked_before_any_download(tmp_path, cut_network):
    cut_network()
    tfds = tfds_download.import_tfds()
    with pytest.raises(InputError, match="one image and one class label"):
        tfds_download.download("imdb_reviews", tmp_path, "", image_and_label)
    places = tfds.builder("places365_small", data_dir=tmp_path)
    assert image_and_label(places.info) == ("image", "label")


def test_a_config_asks_only_for_its_own_files(tmp_path, cut_network):
    cut_network()
    tfds = tfds_download.import_tfds()
    files = tfds_download._files_of(tfds.builder("imagenette/160px-v2", data_dir=tmp_path))
    assert [info.filename for info in files.values()] == ["imagenette2-160.tgz"]


def test_an_archive_of_ones_own_is_checked_and_used(host, tmp_path):
    (file := tmp_path / "mine.tgz").write_bytes(ARCHIVE[:-1])
    with pytest.raises(InputError, match="SHA-256 differs"):
        open_tfds("cifar10", str(file))
    file.write_bytes(ARCHIVE)
    assert_is_the_archive(open_tfds("cifar10", str(file)))
    assert not host.starts


def test_prepared_data_needs_no_network_and_streams_the_same_batches(host, cut_network):
    open_tfds("cifar10")
    cut_network()

    def batches(stream, steps):
        experiment = prepare(tiny_config("tfds:cifar10", {"runtime.stream": stream}))
        assert experiment.loader.split.streamed == (stream == "always")
        return list(experiment.batches(steps))

    assert_equal(batches("always", range(3, 8)), batches("never", range(8))[3:])


def test_array_record_data_is_read_too(host, tmp_path):
    tfds = tfds_download.import_tfds()
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(ARCHIVE)
    options = dataclasses.replace(
        tfds.download.DownloadConfig(try_download_gcs=False), manual_dir=tmp_path
    )
    builder = tfds.builder("cifar10", data_dir=tmp_path / "tfds", file_format="array_record")
    builder.download_and_prepare(download_config=options)
    assert_is_the_archive(open_tfds("cifar10"))
    assert not host.starts
