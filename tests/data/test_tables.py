import contextlib
import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vit_jax.data.sources import open_source
from vit_jax.data.sources.names import warn_of_slips
from vit_jax.messages import InputError

EXPECTED = [("a/1.png", "007"), ("a/2.png", "NA")]


def read(folder, data):
    (folder / "labels.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    source = open_source(str(folder / "labels.csv"))
    return {
        name: [
            (p.removeprefix(f"{folder}/"), s.class_names[c])
            for p, c in zip(s.ids, s.labels, strict=True)
        ]
        for name, s in source.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.png,007\na/2.png,NA\n",
        "\ufeffFile Name;Class\r\na\\1.png;007\r\n;\r\n\r\na\\2.png;NA",
        "My birds, 2026\n\nLABEL\tnote\tIMAGE\nNA\t\ta/2.png\n007\tx, y\t./a/1.png\n",
        'sep=,\npath, label,\n"a/1.png", "007",\na/2.png , NA ,\n',
        "a/1.png,007\na/2.png,NA\n",
        'path,label,note\na/1.png,007\u200b,"dim,\nsmall, far, old"\na/2.png,\ufeffNA\xa0,\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == {"all": EXPECTED}


def test_ids_find_their_files_unless_several_fit(tmp_path):
    for name in ("train/3.png", "train/4.jpg", "test/3.png", "test/5.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"3 fits several images"):
        read(tmp_path, "id,label\n3,a\n4,b\n")
    assert read(tmp_path, "image_id,breed\n4,b\n") == {"all": [("train/4.jpg", "b")]}
    (table := tmp_path / "train.csv").write_text("id,label\n3,a\n4.jpg,b\n5,b\n")
    found = [name.removeprefix(f"{tmp_path}/") for name in open_source(str(table))["all"].ids]
    assert found == ["5", "train/3.png", "train/4.jpg"]  # The first is reported as missing.


def test_a_column_that_may_be_a_split_gets_a_warning(tmp_path, capsys):
    assert read(tmp_path, "path,label,fold\na/1.png,007,0\na/2.png,NA,1\n") == {"all": EXPECTED}
    assert "the column fold" in capsys.readouterr().err


def test_labels_that_look_like_slips_are_named(capsys):
    warn_of_slips(["#N/A", "-1", "1", "Cat", "cat", "dog", "none"])
    assert re.findall(r"\n  (.*)", capsys.readouterr().err) == ["'Cat' and 'cat'", "#N/A"]


@pytest.mark.parametrize(
    ("header", "train", "val"),
    [
        ("split", "Train", "validation"),
        ("partition", "train", "val"),
        ("is_valid", "False", "True"),
    ],
)
def test_a_split_column(tmp_path, header, train, val):
    text = f"path,label,{header}\na/1.png,007,{train}\na/2.png,NA,{val}\n"
    assert read(tmp_path, text) == {"train": EXPECTED[:1], "val": EXPECTED[1:]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n1.png,a\n2.png,\n", "line 3 has no label"),
        ("path,label\n1.png,tabby, cat\n", "line 2 has more cells"),
        ("path,label\n1.png,a\n1.png,b\n", "'a' on line 2 and 'b' on line 3"),
        ('path,label\n1.png,"a\n2.png,b\n', "line break"),
        ('id,label,note\n0,a\n1,b,"dim\n2,a\n3,b\n', "line 3 opens a quote"),
        ("id,partition\n1,train\n2,test\n", "no header row"),
        ("number,breed\n1,a\n", "no header row"),
        ('path,label,note\n1.png,a,"dim\n2.png,b,ok\n', "line 2 opens a quote"),
        ('note,path,label\n"dim,1.png,a\nok,2.png,b\n5",3.png,b', "line 2 opens a quote"),
        ('id,label,note\n0,a,ok\n1,a,"dim\n2,b,ok\n3,b,5"', "line 3 opens a quote"),
        ("path,label\n1.png,é\n".encode("cp1252"), "line 2 is not UTF-8"),
    ],
)
def test_doubtful_tables_are_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(
    st.text("ab,; \"'=0猫", min_size=1).filter(lambda s: s == " ".join(s.split())),
    st.sampled_from(",;\t"),
)
def test_any_label_that_a_writer_saves_comes_back(tmp_path, label, separator):
    with open(file := tmp_path / "written.csv", "w", newline="", encoding="utf-8") as out:
        csv.writer(out, delimiter=separator).writerows([("path", "label"), ("1.png", label)])
    assert read(tmp_path, file.read_bytes()) == {"all": [("1.png", label)]}


@given(st.binary())
def test_any_bytes_give_rows_or_our_error(tmp_path, data):
    with contextlib.suppress(InputError):
        assert read(tmp_path, b"path,label\n" + data)["all"]
