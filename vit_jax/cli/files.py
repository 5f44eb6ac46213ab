"""The file that --out names."""

from collections.abc import Callable

from vit_jax.files import local_path, write_whole
from vit_jax.messages import InputError, cannot_write


def check_suffix(out: str, *suffixes: str) -> str:
    suffix = local_path(out, "--out").suffix.lower().removeprefix(".")
    if suffix not in suffixes:
        raise InputError(f"--out={out} must end in .{' or .'.join(suffixes)}.")
    return suffix


def write_output(out: str, content: bytes, tell: Callable[[str], None] = print) -> None:
    path = local_path(out, "--out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    except OSError as error:
        raise cannot_write(out, error, "--out") from error
    tell(f"Wrote {out}")
