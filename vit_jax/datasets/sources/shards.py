"""What parquet, tars and `.npz` share: finding the shards, their splits, and their columns."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from vit_jax.data.examples import UNSPLIT, Source
from vit_jax.datasets.sources.cells import Table, stacked
from vit_jax.datasets.sources.class_list import class_list_of, read_class_list
from vit_jax.datasets.sources.columns import read_columns
from vit_jax.datasets.sources.indexed import Shard, source_of_shards
from vit_jax.datasets.sources.label_columns import LABELS
from vit_jax.datasets.sources.labels import ClassNames
from vit_jax.datasets.sources.layout import shards_below
from vit_jax.datasets.sources.names import plain, require_one_set_each, split_and_rest
from vit_jax.datasets.sources.options import TableOptions
from vit_jax.messages import InputError, listed, say_once


@dataclasses.dataclass(frozen=True)
class ShardWithCells:
    """A shard whose labels have yet to be read from its columns."""

    shard: Shard
    count: int
    cells: dict[str, list[str]]  # By header. The images' own column is not among them.
    class_names: dict[str, ClassNames] = dataclasses.field(default_factory=dict)  # By header.


def source_of_cells(
    path: Path,
    shards: Sequence[ShardWithCells],
    kind: str,
    options: TableOptions,
    *,
    image_header: str,
    usual_label: str,
) -> Source:
    """Reads the columns of all the shards as one table, so that they mean the same in each."""
    counts = [each.count for each in shards]

    def for_each_row(values: Sequence[object]) -> list:
        return [x for value, count in zip(values, counts, strict=True) for x in [value] * count]

    if not sum(counts):
        raise InputError(f"There are no examples in {path}.")
    cells = stacked([each.cells for each in shards], counts)
    declared = dict.fromkeys(header for each in shards for header in each.class_names)
    table = Table(
        file=path,
        header=[image_header, *cells],
        lines=[row for count in counts for row in range(count)],
        columns=[list(map(str, range(sum(counts)))), *cells.values()],
        path=0,
        unit="row",
        usual_label=usual_label,
        files=for_each_row([Path(each.shard.name) for each in shards]),
        splits=for_each_row([each.shard.split for each in shards]),
        class_names={
            header: for_each_row([each.class_names.get(header, {}) for each in shards])
            for header in declared
            if header in cells
        },
    )
    rows = read_columns(table, kind, options)
    class_names = rows.class_names
    if not class_names and (file := class_list_of(path)):  # The list still orders the classes.
        class_names = [entry.name for entry in read_class_list(file).values()]

    labelled = []
    for each, end in zip(shards, itertools.accumulate(counts), strict=True):
        own = slice(end - each.count, end)
        columns = {name: column[own] for name, column in rows.columns.items()}
        shard = dataclasses.replace(
            each.shard,
            labels=rows.labels[own],
            splits=rows.splits[own],
            class_names=class_names,
            columns=each.shard.columns | columns,
        )
        labelled.append(shard)
    return source_of_shards(labelled, kind, rows.label_column)


def is_needed(header: str, options: TableOptions) -> bool:
    """Says whether a column may hold the labels, or a key names it. It is read even if large."""
    named = [*options.label_column.split(","), options.split_column, options.group]
    records = [name.partition(".")[0] for name in named]
    return plain(header) in (*LABELS, *map(plain, named), *map(plain, records))


def shards_by_split(path: Path, suffix: str) -> dict[Path, str]:
    """Returns each shard's split. Shards lie in `SPLIT/`, or have the split in their names."""
    if path.is_file():
        return {path: UNSPLIT}
    found = {}
    homes: dict[str, set[Path]] = {}  # By split, the folders that hold it.
    sets: dict[str, str] = {}  # The split of each name such as `ood_test`.
    for shard in shards_below(path, suffix):
        names = [*shard.relative_to(path).parts[:-1], _without_numbering(shard.stem)]
        found[shard] = UNSPLIT
        for depth, name in enumerate(names):
            if split := split_and_rest(name)[0]:
                found[shard] = sets[name] = split
                homes.setdefault(split, set()).add(path.joinpath(*names[:depth]))
                break
    if any(len(folders) > 1 for folders in homes.values()):
        others = listed(sorted(set().union(*homes.values())))
        raise InputError(f"{path} has several sets of shards. Name one as the source:{others}")
    require_one_set_each(path, sets)
    unnamed = [shard for shard in found if found[shard] == UNSPLIT]
    if unnamed and list(homes) == ["train"]:
        raise InputError(
            f"Beside train, {path} has shards that name no split. Put train, val or test in their "
            f"names, or move them out:{listed(unnamed)}"
        )
    if unnamed and homes:
        say_once(f"Warning: leaving out these shards, which name no split:{listed(unnamed)}")
        found = {shard: split for shard, split in found.items() if split != UNSPLIT}
    _require_all(list(found))
    return found


def _without_numbering(stem: str) -> str:
    """Returns the name that a set's shards share: `test2` for `test2-00001-of-00008-5f3a9c1e`."""
    words = re.split(r"[\W_]+", re.sub(r"\d+-of-\d+.*", "", stem))
    kept = [word for word in words if not re.fullmatch(r"\d*|[0-9a-f]{8,}", word)]
    name = "_".join(kept)
    return name if len(kept) < len(words) else name.rstrip("0123456789")


def _require_all(shards: list[Path]) -> None:
    """Refuses a gap among names such as `train-00003-of-00008`."""
    series: dict[tuple[str, int], set[int]] = {}
    for shard in shards:
        if found := re.match(r"(.*?)(\d+)-of-(\d+)[^/]*$", shard.as_posix()):
            series.setdefault((found[1], int(found[3])), set()).add(int(found[2]))
    for (start, count), numbers in series.items():
        if len(numbers) < count:
            missing = min(set(range(count)) - numbers)
            raise InputError(
                f"Only {len(numbers)} of the {count} shards {start}* are there, and number "
                f"{missing} is not. Copy the others, or rename the shards that are there to use "
                "only those."
            )
