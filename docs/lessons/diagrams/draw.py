"""Draws the lessons' diagrams as SVG, beside this file: python draw.py."""

import html
import itertools
from collections.abc import Callable
from pathlib import Path

Point = tuple[float, float]
# Data is blue, what is learned is orange, and a fixed operation is grey.
DATA = "#dcebfa"
LEARNED = "#fde3c0"
FIXED = "#eeeeee"
INK = "#222222"


class Drawing:
    def __init__(self) -> None:
        self.parts: list[str] = []

    def text(self, x: float, y: float, words: str, size: int = 14) -> None:
        lines = words.split("\n")
        for index, line in enumerate(lines):
            down = y + (index - (len(lines) - 1) / 2) * 1.25 * size + 0.35 * size
            place = f'x="{x:g}" y="{down:g}" font-size="{size}"'
            self.parts.append(f"<text {place}>{html.escape(line)}</text>")

    def box(self, x: float, y: float, words: str, fill: str, size: Point = (96, 46)) -> None:
        """Centred on (x, y)."""
        place = f'x="{x - size[0] / 2:g}" y="{y - size[1] / 2:g}"'
        shape = f'width="{size[0]:g}" height="{size[1]:g}" rx="{6 * bool(words)}"'
        self.parts.append(f'<rect {place} {shape} fill="{fill}" stroke="{INK}"/>')
        if words:
            self.text(x, y, words)

    def line(self, *points: Point, head: bool = True) -> None:
        path = " ".join(f"{x:g},{y:g}" for x, y in points)
        end = ' marker-end="url(#head)"' * head
        self.parts.append(f'<polyline points="{path}" fill="none" stroke="{INK}"{end}/>')

    def chain(self, x: float, y: float, *steps: tuple[str, str], width: float = 96) -> None:
        """Boxes from left to right, joined by arrows. The first is centred on x."""
        for index, (words, fill) in enumerate(steps):
            centre = x + index * (width + 24)
            self.box(centre, y, words, fill, (width, 46))
            if index:
                self.line((centre - width / 2 - 24, y), (centre - width / 2, y))

    def grid(
        self, x: float, y: float, count: int, cell: float, fill: Callable[[int, int], str]
    ) -> None:
        for row, column in itertools.product(range(count), repeat=2):
            across, down = ((n - (count - 1) / 2) * cell for n in (column, row))
            self.box(x + across, y + down, "", fill(row, column), (cell, cell))

    def save(self, name: str, width: int, height: int) -> None:
        start = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
            f'text-anchor="middle" fill="{INK}">\n<marker id="head" refX="8" refY="4" '
            'markerWidth="8" markerHeight="8" orient="auto"><path d="M0 0L8 4L0 8z"/></marker>\n'
            f'<rect width="{width}" height="{height}" fill="white"/>'
        )
        file = Path(__file__).with_name(f"{name}.svg")
        file.write_text("\n".join([start, *self.parts, "</svg>\n"]), encoding="utf-8")


def learning(d: Drawing) -> tuple[int, int]:
    steps = ("image\n64 pixels", DATA), ("model", LEARNED), ("logits\n10 scores", DATA)
    d.chain(60, 90, *steps, ("softmax", FIXED), ("probabilities", DATA), ("loss", FIXED))
    d.box(660, 24, "label", DATA, (96, 30))
    d.line((660, 39), (660, 67))
    d.line((660, 113), (660, 145), (180, 145), (180, 113))
    d.text(420, 159, "the gradient says how to change the parameters")
    d.text(290, 24, "In all diagrams, blue is data, orange is learned, and grey is fixed.", 13)
    return 720, 176


def attention(d: Drawing) -> tuple[int, int]:
    d.box(50, 110, "tokens\nX", DATA, (76, 46))
    for y, name, letter in ((40, "queries", "Q"), (110, "keys", "K"), (180, "values", "V")):
        d.line((88, 110), (104, 110), (104, y), (124, y))
        d.chain(160, y, ("matrix", LEARNED), (f"{name}\n{letter}", DATA), width=72)
    d.line((292, 40), (372, 40), (372, 52))
    d.line((292, 110), (372, 110), (372, 98))
    d.chain(372, 75, ("dot\nproducts", FIXED), ("÷ √d,\nsoftmax", FIXED), width=80)
    d.line((516, 75), (540, 75))
    d.grid(576, 75, 3, 24, lambda row, column: ("#7fb2e5", DATA)[column != (2, 1, 0)[row]])
    d.text(576, 24, "weights: a row for each query", 13)
    d.line((576, 111), (576, 157))
    d.line((292, 180), (536, 180))
    d.chain(576, 180, ("weighted\nmean", FIXED), ("new\ntokens", DATA), width=80)
    return 730, 214


def heads(d: Drawing) -> tuple[int, int]:
    d.box(60, 80, "Q, K, V\nwidth 8", DATA)
    for y, name, columns in ((40, "head 0", "0 to 3"), (120, "head 1", "4 to 7")):
        d.line((108, 80), (126, 80), (126, y), (150, y))
        d.chain(200, y, (f"channels\n{columns}", DATA), (f"{name}:\nattention", FIXED), width=100)
        d.line((374, y), (392, y), (392, 80), head=False)
    d.line((392, 80), (416, 80))
    d.chain(
        462, 80, ("side by side\nwidth 8", DATA), ("out", LEARNED), ("new\ntokens", DATA), width=92
    )
    return 750, 156


def block(d: Drawing) -> tuple[int, int]:
    d.box(46, 46, "tokens", DATA, (72, 40))
    for x, start, name in ((110, 82, "attention"), (400, 370, "MLP")):
        d.line((start, 46), (x + 228, 46))
        d.line((x, 46), (x, 120), (x + 18, 120))
        d.chain(x + 60, 120, ("LayerNorm", LEARNED), (name, LEARNED), width=84)
        d.line((x + 210, 120), (x + 244, 120), (x + 244, 62))
        d.box(x + 244, 46, "+", FIXED, (32, 32))
        d.text(x + 114, 32, "residual connection", 13)
    d.text(224, 160, "tokens exchange information", 13)
    d.text(514, 160, "each token is worked on alone", 13)
    d.line((660, 46), (684, 46))
    d.box(720, 46, "tokens", DATA, (72, 40))
    return 766, 178


def decoder(d: Drawing) -> tuple[int, int]:
    def stack(x: int, y: int, given: str, name: str, *layers: str) -> int:
        """Draws upwards from y, and gives the top. Each layer has a residual path on its left."""
        d.box(x, y, given, DATA, (190, 30))
        for words, fill in (("embedding", LEARNED), ("+ positions", FIXED)):
            d.line((x, y - 15), (x, y - 33))
            d.box(x, y := y - 48, words, fill, (150, 30))
        bottom = y - 24
        for layer in layers:
            d.line((x, y - 15), (x, y - 49))
            d.line((x, y - 32), (x - 95, y - 32), (x - 95, y - 108), (x - 75, y - 108))
            d.box(x, y - 64, layer, LEARNED, (150, 30))
            d.line((x, y - 79), (x, y - 93))
            d.box(x, y := y - 108, "Add & Norm", LEARNED, (150, 30))
        d.box(x - 6, (bottom + y - 24) / 2, "", "none", (200, bottom - y + 24))
        d.text(x + (140 if x > 300 else -146), (bottom + y) / 2, f"{name}:\nN blocks", 13)
        return y - 15

    top = stack(190, 560, "source", "encoder", "self-attention", "MLP")
    d.line((190, top), (190, top - 26), (314, top - 26), (314, 282), (365, 282))
    d.text(252, top - 38, "keys and values", 13)
    layers = "masked self-attention", "cross-attention", "MLP"
    top = stack(440, 560, "target, shifted right", "decoder", *layers)
    d.line((440, top), (440, 93))
    d.box(440, 78, "linear", LEARNED, (150, 30))
    d.line((440, 63), (440, 45))
    d.box(440, 30, "logits of each next token", DATA, (190, 30))
    return 630, 586


def vit(d: Drawing) -> tuple[int, int]:
    tints = ("#c6def5", "#9cc5ec", "#7fb2e5", DATA)
    d.grid(70, 342, 2, 38, lambda row, column: tints[2 * row + column])
    d.text(70, 394, "image")
    d.line((114, 356), (284, 356))
    d.text(198, 343, "cut into patches", 13)
    for index, x in enumerate(range(230, 551, 80)):
        if index:
            d.box(x, 356, "", tints[index - 1], (38, 38))
            d.line((x, 337), (x, 315))
        d.line((x, 281), (x, 259))
        d.box(x, 244, f"+ P[{index}]", LEARNED, (64, 30))
        d.line((x, 229), (x, 207))
        d.line((x, 145), (x, 123))
        d.box(x, 108, f"token {index}", FIXED if index else DATA, (64, 30))
    d.box(230, 298, "class\ntoken", LEARNED, (64, 38))
    d.box(430, 298, "patch embedding: one matrix E for all", LEARNED, (304, 34))
    d.text(140, 244, "positions")
    d.box(
        390, 176, "encoder: a stack of blocks (lesson 2),\nand a last LayerNorm", LEARNED, (384, 62)
    )
    d.text(630, 108, "not read", 13)
    d.line((230, 93), (230, 59))
    d.chain(
        230,
        36,
        ("head", LEARNED),
        ("logits", DATA),
        ("softmax", FIXED),
        ("“horse”", DATA),
        width=82,
    )
    return 680, 410


def loop(d: Drawing) -> tuple[int, int]:
    steps = ("a random\nbatch", DATA), ("augment", FIXED), ("ViT", LEARNED), ("loss", FIXED)
    d.chain(60, 40, *steps, ("gradient", DATA), ("AdamW", FIXED))
    d.line((660, 63), (660, 96), (300, 96), (300, 63))
    d.text(480, 110, "new parameters, at the schedule's learning rate", 13)
    return 720, 128


def reach(d: Drawing) -> tuple[int, int]:
    for x, name, side in (
        (80, "CNN, first layer", 1),
        (240, "CNN, second layer", 2),
        (440, "ViT, first block", 9),
    ):

        def fill(row: int, column: int, side: int = side) -> str:
            apart = max(abs(row - 3), abs(column - 3))
            return "#1f5fa8" if not apart else "#9cc5ec" if apart <= side else "white"

        d.grid(x, 76, 7, 18, fill)
        d.text(x, 156, name)
    d.text(260, 184, "The positions that can affect the dark one, without pooling", 13)
    return 520, 200


def positions(d: Drawing) -> tuple[int, int]:
    steps = ("tokens", DATA), ("queries\nand keys", DATA), ("scores", DATA), ("softmax", FIXED)
    d.chain(84, 126, *steps, ("weights", DATA), width=116)
    ways = (
        ("add a table:\nlearned, or waves", LEARNED),
        ("rotate them:\nRoPE", FIXED),
        ("add a bias:\nrelative", LEARNED),
    )
    for index, (words, fill) in enumerate(ways):
        d.box(84 + 140 * index, 40, words, fill, (130, 46))
        d.line((84 + 140 * index, 63), (84 + 140 * index, 103))
    return 714, 162


def without_labels(d: Drawing) -> tuple[int, int]:
    d.text(40, 18, "SimCLR")
    d.box(52, 76, "image", DATA, (80, 46))
    for y, name in ((46, "one view"), (106, "another")):
        d.line((92, 76), (110, 76), (110, y), (132, y))
        d.chain(180, y, (name, DATA), ("the ViT", LEARNED), ("features", DATA))
        d.line((468, y), (488, y), (488, 76), head=False)
    d.line((488, 76), (512, 76))
    d.box(610, 76, "loss: near each other,\nand far from other images", FIXED, (196, 46))
    d.text(30, 160, "MAE")
    d.grid(
        52, 208, 4, 15, lambda row, column: "#7fb2e5" if (row * 3 + column) % 4 == 1 else "white"
    )
    d.line((82, 208), (132, 208))
    d.chain(
        180,
        208,
        ("the visible\nquarter", DATA),
        ("the ViT", LEARNED),
        ("a small\ndecoder", LEARNED),
    )
    d.line((468, 208), (512, 208))
    d.box(610, 208, "loss: the error in\nthe hidden patches", FIXED, (196, 46))
    return 720, 250


def two_towers(d: Drawing) -> tuple[int, int]:
    d.chain(64, 36, ("4 captions", DATA), ("text tower", LEARNED), ("4 vectors v", DATA), width=104)
    d.chain(64, 130, ("4 images", DATA), ("image tower", LEARNED), ("4 vectors u", DATA), width=104)
    d.line((372, 36), (470, 36), (470, 78))
    d.line((372, 130), (418, 130))
    d.grid(470, 130, 4, 26, lambda row, column: "#1f5fa8" if row == column else DATA)
    d.text(620, 130, "every cosine u · v:\nthe loss raises the diagonal,\nand lowers the rest", 13)
    return 716, 194


def experiment(d: Drawing) -> tuple[int, int]:
    for y, name in ((36, "baseline"), (106, "your change")):
        d.chain(60, y, (name, DATA), ("train with\neach seed", LEARNED), ("scores\non val", DATA))
        d.line((348, y), (364, y), (364, 71), head=False)
    d.line((364, 71), (386, 71))
    d.chain(
        434,
        71,
        ("difference,\nand interval", FIXED),
        ("choose", FIXED),
        ("score test,\nonce", DATA),
    )
    return 734, 142


if __name__ == "__main__":
    figures = (learning, attention, heads, block, decoder, vit, loop, reach, positions)
    for figure in (*figures, without_labels, two_towers, experiment):
        drawing = Drawing()
        drawing.save(figure.__name__, *figure(drawing))
