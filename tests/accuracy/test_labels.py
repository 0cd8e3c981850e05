import numpy as np
import pytest

import requant
from requant.accuracy.labels import read_labels
from requant.samples.sources import open_source


def labels(tmp_path, content, files=("0.png", "1.png", "sub/c d.png")):
    for name in files:
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    if content is not None:
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_labels(content and tmp_path / "labels.csv", open_source(tmp_path / "images", "unit"))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n0.png,1\n1.png,0\nsub/c d.png,7\n",
        "1.png,0\nc d.png,7\n0.png,1\nother.png,3",
        '\ufeff"File";"Label"\r\n"0.png";"1,0"\r\n1.png;0,0\r\n;\r\nsub\\c d.png;7,0\r\n',
        "My labels\n\nlabel\timage\n1.0\t/data/images/0.PNG\n0.0\t1.png\n7.0\tc d.png\n",
        ",file,name,class_id\n0,1.png,x,0\n1,0.png,y,1\n2,c d.png,z,7\n",
        '0.png 1.000000e+00\n1.png 0.000000e+00\n"c d.png" 7.000000e+00\n',
        "id,label\r0 , 1 \r1,0\rc d,7\r",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert labels(tmp_path, text).values.tolist() == [1, 0, 7]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0.png,1\n1.png,0\n", "no label for .*c d.png"),
        ("0.png,1\n1.png,\nc d.png,7\n", "line 2 .* no label"),
        ("0.png,1\n1.png,0\nc d.png,7\n0.png,2\n", "line 4 .* second label"),
        ("0.png,1\n1.png,0.5\nc d.png,7\n", "`0.5` is no whole number"),
        ("0.png,1,2\n1.png,0,2\nc d.png,7,2\n", "which column"),
        ("0.png;1.000\n1.png;0\nc d.png;7\n", "`1.000` is no whole number"),
        ("a,b\n", "names a file"),
        ("0.png,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, cause):
    with pytest.raises(requant.InputError, match=cause):
        labels(tmp_path, content)


def test_subfolders_are_numbers_or_sorted_names(tmp_path):
    numbered = labels(tmp_path / "a", None, ("10/x.png", "2/x.png"))
    named = labels(tmp_path / "b", None, ("dog/x.png", "cat/x.png", "dog/y.png"))
    assert (numbered.values.tolist(), numbered.names) == ([10, 2], 0)
    assert (named.values.tolist(), named.names) == ([0, 1, 1], 2)


def test_an_npy_is_never_unpickled(tmp_path):
    np.save(tmp_path / "labels.npy", np.array([{}]))
    with pytest.raises(requant.InputError, match="cannot read the labels"):
        read_labels(tmp_path / "labels.npy", tmp_path)
