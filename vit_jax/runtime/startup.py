"""JAX's process-wide settings. They are made when work starts, and never on import."""

import atexit
import contextlib
import ctypes
import logging
import os
import platform
import warnings
import zlib
from pathlib import Path

import jax
import joblib
from ml_collections import ConfigDict

from vit_jax.cache import cache_folder, trim

# With more devices, each one's part of a usual batch would be less than one micro-batch.
MAX_CPU_DEVICES = 16


def usable_cores() -> int:
    """Counts the physical cores within this process's affinity and its container's limit."""
    return joblib.cpu_count(only_physical_cores=True)


def start(runtime: ConfigDict) -> None:
    """Sets up the compilation cache, the CPU's devices, and the connection to any other hosts.

    Whatever the caller has already set in JAX stays as it is.
    """
    if runtime.coordinator or jax.distributed.is_initialized():
        _disable_cache()
    else:
        _enable_cache()
    _split_cpu(runtime.devices)
    if runtime.coordinator and not jax.distributed.is_initialized():
        from vit_jax.runtime import cluster

        cluster.join(runtime)
    _silence_false_alarm()  # This call starts JAX, and so comes last.


def _split_cpu(devices: int) -> None:
    """Makes each core a device. One core on its own examples beats all cores on each product."""
    set_in_config = jax.config.values["jax_num_cpu_devices"] > 0
    set_by_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if set_in_config or set_by_flag:
        return
    with contextlib.suppress(RuntimeError):  # If JAX is already running, its devices are used.
        jax.config.update("jax_num_cpu_devices", devices or min(usable_cores(), MAX_CPU_DEVICES))


def compiler_options() -> dict[str, int]:
    """Lets XLA use AVX-512's whole width for element-wise steps, where the processor has it."""
    return {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else {}


def share_one_heap() -> None:
    """Lets `keep_freed_memory` hold in every thread. It must be called before JAX starts its own.

    A thread's own heap holds at most 64 MB, and glibc returns any larger block at once. Threads
    take turns at a shared heap, so a machine with many cores is left as it is.
    """
    if platform.libc_ver()[0] == "glibc" and usable_cores() <= MAX_CPU_DEVICES:
        arena_max = -8  # M_ARENA_MAX in malloc.h.
        ctypes.CDLL(None).mallopt(arena_max, 1)


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks, whose pages each step would fault in again.

    The setting holds for the whole process, so only the commands that train or serve ask for it.
    """
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        trim_threshold = -1  # M_TRIM_THRESHOLD in malloc.h.
        mmap_max = -4  # M_MMAP_MAX.
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)  # The most that it takes.
        ctypes.CDLL(None).mallopt(mmap_max, 0)


# JAX's persistent compilation cache lacks checksums. JAX keys an entry by the program, its own
# version and the processor, so none goes stale. But with zstandard installed it would run a damaged
# entry unchecked, and it never replaces one.


MAX_CACHE_BYTES = 2**28


def _enable_cache() -> None:
    """Turns the cache on, unless the caller has one, and drops the entries that are not intact."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder("compiled")
    with contextlib.suppress(OSError):  # No cache is better than an unchecked one.
        folder.mkdir(parents=True, exist_ok=True)
        trim(list(folder.glob("*-cache")), MAX_CACHE_BYTES)
        seals = {entry: _seal_of(entry) for entry in folder.glob("*-cache")}
        intact = {file for pair in seals.items() if pair[1].exists() for file in pair}
        for file in {*seals, *folder.glob("*.whole"), *folder.glob("*.crc")} - intact:
            file.unlink(missing_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
        atexit.register(seal_cache)


def seal_cache() -> None:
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


def _silence_false_alarm() -> None:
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


def _disable_cache() -> None:
    """Turns the cache off for many hosts. If only one found an entry, the others might hang."""
    if jax.config.values["jax_compilation_cache_dir"] == str(cache_folder("compiled")):
        jax.config.update("jax_compilation_cache_dir", None)


def _seal_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.{zlib.crc32(entry.read_bytes()):08x}.whole")
