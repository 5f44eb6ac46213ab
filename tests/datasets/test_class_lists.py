"""Lists of classes as people type them and as spreadsheets save them."""

import pytest

from vit_jax.datasets.sources.class_list import read_class_list
from vit_jax.messages import InputError


def read(folder, text):
    (folder / "classes.txt").write_bytes(text.encode())
    return read_class_list(folder / "classes.txt")


def names(folder, text):
    return {number: entry.name for number, entry in read(folder, text).items()}


@pytest.mark.parametrize(
    "text",
    [
        "sky\nroad\nlight 2\n\n",
        "\ufeffname\r\nsky\r\nroad\r\nlight 2",
        'My classes\n\n"Class Name"\n"sky"\n"road"\n"light 2"\n',
        "Classes of the streets\nname\nsky\nroad\nlight 2\n",
        "Labels, final version\nid,name\n0,sky\n1,road\n2,light 2\n",
        "id,name\n2,light 2\n0,sky\n1,road\n",
        "Pixel Value, Class\n0, sky\n1, road\n2, light 2\n",
        "label\tname\n0\tsky\n1\troad\n2\tlight 2\n",
        "sep=;\nMy classes;;\nName;Notes;ID\nsky;blue, mostly;0\n;;\nroad;;1,0\nlight 2;;2.0\n",
        "Nummer;Klasse\n0;sky\n1;road\n2;light 2\n",
        "1 road\n0 sky\n2 light 2\n",
        "0: sky\n1: road\n2: light 2\n",
        "My classes\n0. sky\n1. road\n2. light 2\n",
        "road,1\nsky,0\nlight 2,2\n",
    ],
)
def test_headers_titles_and_numbers_shift_no_name(text, tmp_path):
    assert names(tmp_path, text) == {0: "sky", 1: "road", 2: "light 2"}


@pytest.mark.parametrize(
    "lines",
    [
        ["grade 1", "grade 2", "grade 3"],
        ["30 mph", "50 mph", "7 up"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["bottle", "label", "cap"],
        ["1", "2", "3"],
    ],
)
def test_names_that_look_like_numbering_or_headers_stay_whole(lines, tmp_path):
    assert names(tmp_path, "\n".join(lines)) == dict(enumerate(lines))


def test_numbers_may_start_anywhere(tmp_path):
    assert names(tmp_path, "26,car\n7,road\n") == {7: "road", 26: "car"}


@pytest.mark.parametrize(
    "text",
    [
        "name,r,g,b\nsky,0.00E+00,0,0\nroad,1.28E+02,6.40E+01,1.28E+02\n",
        "sep=;\nStreets;;;\nname;r;g;b\nsky;0;0;0\nroad;1,28E+02;64,0;128\n",
        "id,name,color\n1,road,#804080\n0,sky,#000000\n",
        "Streets\n\nsky 0 0 0\nroad 1.28E+02 64 128.0\n",
        "1 road 128,64,128\n0 sky 0,0,0\n",
    ],
)
def test_colours(text, tmp_path):
    found = [(entry.name, entry.colour) for entry in read(tmp_path, text).values()]
    assert found == [("sky", 0), ("road", 0x804080)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sky\n\nroad\n", "line 2 is empty"),
        ("0,sky\n0,road\n", "line 2 repeats the number 0"),
        ("background\n1 sky\n2 road\n", "line 1 has no number"),
        ("id,name\n0,sky\n,road\n", "line 3: only some lines have a number"),
        ("sky 0,0,0\nroad\n", "line 2: this line has no colour"),
    ],
)
def test_a_doubtful_list_is_refused_by_its_line(text, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)
