"""Our speed beside the fastest peers', each in its best mode.

    python -m benchmarks.peers [ROW ...] --peer-python=PYTHON [--rounds=7]

The peer's Python needs torch, transformers, pillow, peft and openvino. A peer's modes are tried
first, and the fastest then take turns with us. A ratio is the median of the rounds' own ratios to
the best of those modes, since a machine's speed drifts.
"""

import contextlib
import dataclasses
import functools
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator

import numpy as np

import vit_jax
from benchmarks import harness, pretrained, steps
from benchmarks.waiting import print_ratios, seconds
from vit_jax.runtime import startup
from vit_jax.training.build import prepare

Rate = Callable[[], float]  # Does some work, and returns its images a second.
MINI_VIT_STEPS = 60
CLOSE = 0.9  # A mode with this fraction of the fastest one's rate stays in the race.


@contextlib.contextmanager
def transformers_peer(python: str, model: str, device: str = "cpu") -> Iterator[Callable]:
    """Yields a function that takes the fields of `transformers_peer.Work`, and returns its rate."""
    command = [python, pretrained.PEER, "speed", model, device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def rate(**work: object) -> float:
            print(json.dumps(work), file=run.stdin, flush=True)
            return float(run.stdout.readline())

        yield rate


def our_features(side: int, images: int, precision: str) -> Rate:
    model = vit_jax.load(f"hf:{pretrained.DINO}", image_size=side, precision=precision)
    pixels = np.random.default_rng(0).integers(256, size=(images, side, side, 3), dtype=np.uint8)
    return lambda: images / seconds(model.embed, pixels)


def our_step(side: int, images: int, keys: dict[str, object]) -> Rate:
    """A step of `finetune` on all twelve blocks, on one resident batch, with its augmentation."""
    keys = keys | {"data.source": "digits", "data.train_limit": 32, "data.eval_limit": 2}
    keys |= {"data.image_size": side, "train.batch_size": images, "transfer.from_probe": False}
    run = steps.Run(prepare(vit_jax.load_config("finetune", keys)))
    startup.keep_freed_memory()  # As the training command does.
    return lambda: images / run.step()


def our_mini_vit(precision: str) -> Rate:
    """The real command's rate, with its loading, augmentation, logs and checkpoint."""
    keys = {"data.train_limit": 128 * MINI_VIT_STEPS, "data.eval_limit": 128, "train.epochs": 1}
    keys |= {"train.precision": precision, "runtime.tensorboard": False}
    return lambda: harness.train("mini_vit", keys).output["images_per_second"]


@dataclasses.dataclass(frozen=True)
class Row:
    job: str  # "features", "lora" or "step", as in `transformers_peer.py`.
    side: int
    images: int  # In one timing, which for training is one step.
    precision: str
    peer_modes: str  # Each is MODE:BATCH, since a peer may take a few images at a time, as we do.

    def ours(self) -> Rate:
        if self.job == "features":
            return our_features(self.side, self.images, self.precision)
        rank = 8 if self.job == "lora" else 0
        keys = {"transfer.lora_rank": rank, "train.precision": self.precision}
        return our_step(self.side, self.images, keys)

    def theirs(self, rate: Callable[..., float]) -> dict[str, Rate]:
        work = {"job": self.job, "side": self.side, "images": self.images}
        pairs = (each.split(":") for each in self.peer_modes.split())
        return {
            f"{mode}, batch {batch}": functools.partial(rate, **work, mode=mode, batch=int(batch))
            for mode, batch in pairs
        }


OPENVINO = "openvino:1 openvino:8 openvino-streams:1"
ROWS = {
    "lora": Row("lora", 196, 16, "bfloat16", "bf16:4 bf16:16 compile-bf16:16"),
    "float32": Row("features", 224, 32, "float32", OPENVINO),
    "bfloat16": Row("features", 224, 32, "bfloat16", OPENVINO.replace(":", "-bf16:")),
    "518": Row("step", 518, 2, "float32", "eager:1 eager:2 compile:1"),
}


def race(
    name: str, ours: dict[str, Rate], theirs: dict[str, Rate], rounds: int, warm_up: bool = True
) -> None:
    """A rate that comes from a process of its own needs no `warm_up`."""
    for rate in (*ours.values(), *theirs.values()) if warm_up else ():
        rate()
    tried = {mode: rate() for mode, rate in theirs.items()}
    close = [mode for mode in tried if tried[mode] >= CLOSE * max(tried.values())]
    runners = ours | {mode: theirs[mode] for mode in close}
    found = [{runner: rate() for runner, rate in runners.items()} for _ in range(rounds)]
    best = max(close, key=lambda mode: statistics.median(each[mode] for each in found))
    print(f"{name}, on {harness.machine()}")
    print("Tried:", "; ".join(f"{mode}: {rate:.3g}" for mode, rate in tried.items()), end="\n\n")
    print_ratios("images/s", found, best)


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("rows", nargs="*", default=["mini_vit", *ROWS])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    startup.share_one_heap()  # As the training command does.

    def torch_rate(mode: str) -> float:
        outcome = harness.peer(args.peer_python, "speed", "--mode", mode, "--steps", 9)
        return outcome.output["images_per_second"]

    for name in args.rows:
        if name == "mini_vit":
            precisions = ["float32", "bfloat16"] if "bf16" in harness.peer_modes() else ["float32"]
            ours = {f"ours, {each}": our_mini_vit(each) for each in precisions}
            theirs = {mode: functools.partial(torch_rate, mode) for mode in harness.peer_modes()}
            race(name, ours, theirs, args.rounds, warm_up=False)
        elif ROWS[name].precision == "bfloat16" and "bf16" not in harness.peer_modes():
            print(f"{name} was not run: this processor has no bfloat16 instructions.\n")
        else:
            with transformers_peer(args.peer_python, pretrained.DINO) as rate:
                race(name, {"ours": ROWS[name].ours()}, ROWS[name].theirs(rate), args.rounds)


if __name__ == "__main__":
    main()
