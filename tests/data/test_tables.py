import contextlib
import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vit_jax.data.images.sources import open_source
from vit_jax.messages import InputError

EXPECTED = [("a/1.png", "007"), ("a/2.png", "NA")]


def read(folder, data):
    (folder / "labels.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    source = open_source(str(folder / "labels.csv"))
    return {
        name: [
            (p.removeprefix(f"{folder}/"), source.class_names[c])
            for p, c in zip(s.names, s.labels, strict=True)
        ]
        for name, s in source.splits.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.png,007\na/2.png,NA\n",
        "\ufeffFile Name;Class\r\na\\1.png;007\r\n;\r\n\r\na\\2.png;NA",
        "My birds, 2026\n\nLABEL\tnote\tIMAGE\nNA\t\ta/2.png\n007\tx, y\t./a/1.png\n",
        'sep=,\npath, label,\n"a/1.png", "007",\na/2.png , NA ,\n',
        "a/1.png,007\na/2.png,NA\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == {"all": EXPECTED}


def test_a_split_column(tmp_path):
    text = "path,label,split\na/1.png,007,Train\na/2.png,NA,validation\n"
    assert read(tmp_path, text) == {"train": EXPECTED[:1], "val": EXPECTED[1:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.png,a\n2.png,\n", "line 3 has no label"),
        ("path,label\n1.png,tabby, cat\n", "line 2 has more cells"),
        ("path,label\n1.png,a\n1.png,b\n", "'a' on line 2 and 'b' on line 3"),
        ('path,label\n1.png,"a\n2.png,b\n', "line break"),
        ("id,breed\n1,a\n", "no header row"),
        ("path,label\n1.png,é\n".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_doubtful_tables_are_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(
    st.text("ab,;\t \"'=0猫", min_size=1).filter(lambda s: s == s.strip()), st.sampled_from(",;\t")
)
def test_any_label_that_a_writer_saves_comes_back(tmp_path, label, separator):
    with open(file := tmp_path / "written.csv", "w", newline="", encoding="utf-8") as out:
        csv.writer(out, delimiter=separator).writerows([("path", "label"), ("1.png", label)])
    assert read(tmp_path, file.read_bytes()) == {"all": [("1.png", label)]}


@given(st.binary())
def test_any_bytes_give_rows_or_our_error(tmp_path, data):
    with contextlib.suppress(InputError):
        assert read(tmp_path, b"path,label\n" + data)["all"]
