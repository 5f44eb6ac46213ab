"""JAX's persistent compilation cache, with the checksums that it lacks.

JAX keys an entry by the program, its own version and the processor, so none goes stale. But with
zstandard installed it would run a damaged entry unchecked, and it never replaces one.
"""

import atexit
import contextlib
import logging
import warnings
import zlib
from pathlib import Path

import jax

from vit_jax.cache import cache_folder, trim

MAX_BYTES = 2**28


def enable() -> None:
    """Turns the cache on, unless the caller has one, and drops the entries that are not intact."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):  # No cache is better than an unchecked one.
        folder.mkdir(parents=True, exist_ok=True)
        trim(list(folder.glob("*-cache")), MAX_BYTES)
        seals = {entry: _seal_of(entry) for entry in folder.glob("*-cache")}
        intact = {file for pair in seals.items() if pair[1].exists() for file in pair}
        for file in {*seals, *folder.glob("*.whole"), *folder.glob("*.crc")} - intact:
            file.unlink(missing_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        atexit.register(seal)


def seal() -> None:
    """Records the checksum of each new entry that is whole, so that later processes trust it."""
    folder = cache_folder("compiled")
    sealed = {file.name.partition(".")[0] for file in folder.glob("*.whole")}
    for entry in folder.glob("*-cache"):
        if entry.name.partition(".")[0] not in sealed:
            # A failed write leaves a cut entry, which does not decompress. The import is private:
            # in a JAX that lacks it, no entry is trusted, and everything is compiled anew.
            with contextlib.suppress(Exception):
                from jax._src.compilation_cache import decompress_executable

                decompress_executable(entry.read_bytes())
                _seal_of(entry).touch()


def silence_false_alarm() -> None:
    """Stops jax 0.10.1 from warning of SIGILL for each cached program on a CPU (jax#38445).

    XLA takes two tuning hints for instructions that the processor lacks. Its log can only be
    turned off as a whole. JAX's own warnings stay, and real failures are still raised.
    """
    user_chose_a_level = jax.config.values["jax_logging_level"] not in (None, "NOTSET")
    if jax.__version_info__ >= (0, 10, 2) or user_chose_a_level or jax.default_backend() != "cpu":
        return
    loggers = [logging.getLogger("jax"), logging.getLogger("jaxlib")]
    before = [(logger.level, list(logger.handlers)) for logger in loggers]
    jax.config.update("jax_logging_level", "CRITICAL")  # This sets the Python loggers too.
    for logger, (level, handlers) in zip(loggers, before, strict=True):
        logger.setLevel(level)
        logger.handlers = handlers


def disable() -> None:
    """Turns the cache off for many hosts. If only one found an entry, the others might hang."""
    if jax.config.values["jax_compilation_cache_dir"] == str(cache_folder("compiled")):
        jax.config.update("jax_compilation_cache_dir", None)


def _seal_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.{zlib.crc32(entry.read_bytes()):08x}.whole")
