"""How much sooner `sprint` reaches the reference's accuracy than the peer ends its 20 epochs.

    python -m benchmarks.sprint --peer-python=PYTHON_WITH_TORCH

Each time is of the whole command, with the test evaluation. The first run has empty caches, and a
seed that no later run shares. The peer is timed in its best mode right after each run.
"""

import os
import tempfile

from benchmarks import harness

PEER_IMAGES = 1_000_000


def main() -> None:
    parser = harness.parser_with_peer(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-mode", help="its best mode, if that is known already")
    args = parser.parse_args()

    def peer_rate(mode: str) -> float:
        outcome = harness.peer(args.peer_python, "speed", "--mode", mode, "--steps", 10)
        return outcome.output["images_per_second"]

    best, rows = args.peer_mode or max(harness.peer_modes(), key=peer_rate), []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANNOTATED_VIT_CACHE"] = cache
        for seed in (args.seeds, *range(args.seeds)):
            run = harness.train("sprint", {"seed": seed})
            peer_seconds = PEER_IMAGES / peer_rate(best)
            row = [seed, "warm" if rows else "empty", f"{run.output['test_accuracy']:.2%}"]
            row += [f"{run.seconds:.1f} s", f"{peer_seconds:,.0f} s"]
            rows.append([*row, f"{peer_seconds / run.seconds:.0f}"])
    print(harness.machine(), end="\n\n")
    peer = f"the peer's 20 epochs ({best})"
    harness.print_table(["seed", "caches", "test accuracy", "time", peer, "times sooner"], rows)


if __name__ == "__main__":
    main()
