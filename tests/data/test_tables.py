"""`--inputs` with CSV, TSV and JSON Lines, as programs and spreadsheets save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnxfuse import InputError, verify
from tests.support.feeds import read_cases, read_feeds
from tests.support.networks import TOKENIZER, parse

ROWS = [[1.5, -2, 1234.25], [0.125, 5, 6]]
TEXTS = ['Red, "they" said', "one; two\nthree", "NA"]


def taking(*inputs):
    first = inputs[0].split()
    return parse(f"({', '.join(inputs)}) => ({first[0]} out) {{ out = Identity({first[1]}) }}")


def fed(name, text, *inputs, **options):
    Path(name).write_bytes(text.encode())
    feeds = read_feeds(taking(*inputs), name, **options)
    return {key: np.concatenate([feed[key] for feed in feeds]).tolist() for key in feeds[0]}


@pytest.mark.parametrize("batch", ["N", "1"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "a,b,c\n1.5,-2,1234.25\n0.125,5,6\n"),
        ("a.csv", "1.5,-2,1234.25\n0.125,5,6"),
        ("A.CSV", '\ufeffa,b,c,,\r\n1.5, -2,"1,234.25",,\r\n,,,,\r\n12.5%,5,6,,\r\n,,,,\r\n'),
        ("a.csv", "a;b;c\n1,5;-2;1.234,25\n0,125;5;6\n"),
        ("a.csv", "sep=|\na|b|c\n1.5|(2)|1 234.25\n1.25E-01|5|6\n"),
        ("a.csv", "Sales in May,,\n\na,b,c\n1.5,−2,1234.25\n0.125,5,6\n"),
        ("a.csv", "n,a,b,c\np,1.5,-2,1234.25\nq,0.125,5,6\nTotal,1.625,3,1240.25\n"),
        ("a.csv", "Sizes,,,Rest\nwide,high,deep,label\n1.5,-2,1234.25,0\n0.125,5,6,1\n"),
        ("a.csv", "wide,high,deep,label\ncm,cm,m,-\n1.5,-2,1234.25,0\n0.125,5,6,1\n"),
        ("a.csv", ",0,1,2\n0,1.5,-2,1234.25\n1,0.125,5,6\n"),
        ("a.csv", "id,a,b,c,name,label\n1,1.5,-2,1234.25,p,0\n2,0.125,5,6,q,1\n"),
        ("a.csv", "x_2,x_0,x_1,weight\n1234.25,1.5,-2,9\n6,0.125,5,9\n"),
        ("a.csv", "x,y,z\n1.5,-2,1234.25\n0.125,5,6\n"),
        ("a.csv", 'x,n\n"[1.5, -2, 1234.25]",1\n"[0.125, 5, 6]",2\n'),
        ("a.tsv", "a\tb\tc\n1.5\t-2\t1234.25\n0.125\t5\t6\n"),
        ("a.txt", "1.5e0 -2 1234.25\n0.125 5 6\n"),
        ("a.jsonl", "[1.5, -2, 1234.25]\n\n[0.125, 5, 6]\n"),
        ("a.jsonl", '{"x": [[1.5, -2, 1234.25]], "label": 1}\n{"x": [0.125, 5, 6]}\n'),
        ("a.jsonl", '{"a": 1.5, "b": -2, "c": 1234.25}\n{"c": 6, "a": 0.125, "b": "5"}\n'),
    ],
)
def test_every_spelling_gives_the_same_numbers(name, text, batch):
    assert fed(name, text, f"float[{batch},3] x") == {"x": ROWS}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"Red, ""they"" said",1\n"one; two\r\nthree",0\nNA,1\n'),
        ("a.csv", 'Review\n"Red, ""they"" said"\n"one; two\nthree"\nNA\n'),
        ("a.csv", 'mood;text\nglad;"Red, ""they"" said"\nsad;"one; two\nthree"\nsad;\nsad;NA\n'),
        ("a.tsv", 'text\tlabel\n"Red, ""they"" said"\t1\n"one; two\nthree"\t0\nNA\t1\n'),
        ("a.jsonl", "".join(f"{json.dumps(text)}\n" for text in TEXTS)),
    ],
)
def test_every_spelling_gives_the_same_texts(name, text):
    assert fed(name, text, "string[N] words") == {"words": TEXTS}


def test_bare_quotes_between_tabs_are_text():
    text = 'text\tlabel\n"Stop, he said\t1\nat 5"\t0\n'
    assert fed("a.tsv", text, "string[N] s") == {"s": ['"Stop, he said', 'at 5"']}


def test_columns_go_to_inputs_by_name():
    text = "Home Town,age,id,paid\nOslo,,9007199254740993,TRUE\n007,3.5,2.0,false\n"
    found = fed(
        "a.csv", text, "float[N,1] age", "string[N] home_town", "int64[N] id", "bool[N] paid"
    )
    assert np.array_equal(found.pop("age"), [[np.nan], [3.5]], equal_nan=True)
    assert found == {"home_town": ["Oslo", "007"], "id": [2**53 + 1, 2], "paid": [True, False]}


def test_an_input_without_a_column_is_named():
    Path("a.csv").write_text("age,hieght\n1,2\n")
    (case,) = read_cases(taking("float[N] age", "float[N] height"), "a.csv")
    assert "no column for height" in case.note


def test_the_flag_picks_columns_and_their_inputs():
    text = "a,b,c\n1,2,3\n"
    assert fed("a.csv", text, "float[N,2] x", columns=["c", "a"]) == {"x": [[3, 1]]}
    both = fed("a.csv", text, "float[N,2] x", "float[N] z", columns={"x": ["b", "c"], "z": "a"})
    assert both == {"x": [[2, 3]], "z": [1]}
    assert fed("a.csv", "1,2,3\n", "float[N,2] x", columns=["3", "2"]) == {"x": [[3, 2]]}


def test_rows_of_other_lengths_get_their_own_batch():
    Path("a.jsonl").write_text('{"ids": [1, 2]}\n{"ids": [3, 4]}\n{"ids": [5]}\n')
    cases = read_cases(taking("int64[N,T] ids"), "a.jsonl")
    assert {case.label: case.feed["ids"].tolist() for case in cases} == {
        "a.jsonl, lines 1 to 2": [[1, 2], [3, 4]],
        "a.jsonl, line 3": [[5]],
    }


def test_paths_of_images_count_from_the_table_and_go_with_its_texts():
    Path("set/photos").mkdir(parents=True)
    Path("tokenizer.json").write_text(json.dumps(TOKENIZER))
    for shade in (10, 20):
        Image.new("L", (1, 1), shade).save(f"set/photos/{shade}.png")
    text = "file,caption,label\nphotos/20.png,red fox,0\nphotos\\10.png,fox,1\n"
    inputs = ("uint8[N,1,H,W] x", "int64[N,T] input_ids", "int64[N,T] attention_mask")
    found = fed("set/a.csv", text, *inputs)
    assert (found["x"], found["input_ids"]) == ([[[[20]]], [[[10]]]], [[1, 2], [2, 0]])
    assert fed("set/a.txt", "photos/10.png\n", inputs[0]) == {"x": [[[[10]]]]}
    with pytest.raises(InputError, match=r"line 2, column 1: 'b\.png' is no file"):
        fed("set/a.txt", "photos/10.png\nb.png\n", inputs[0])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "a;b\n1.234;5\n", "line 2, column a: '1.234' may be 1.234 or 1234"),
        ("a.csv", 'a,b\n"1,234",5\n', "'1,234' may be 1.234 or 1234"),
        ("a.csv", "a;b\n1,5;1\n2.5;1\n", "line 3, column a: '2.5' does not have the decimal mark"),
        ("a.csv", "a,b\n1,2\n3,4\n#REF!,6\n", "line 4, column a: '#REF!' is not a number"),
        ("a.csv", "a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 cells, and line 1 has 2"),
        ("a.csv", "a,b\n1,2\n3\n", "line 3 has 1 cell"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', "line 2: a quote does not end"),
        ("a.csv", "a,b\n1,1e39\n", "does not fit x, which is float32"),
        ("a.csv", "a,b,c\n1,2,3\n", "3 columns of numbers (a, b, c)"),
        ("a.csv", "a,b\n", "holds a header and no rows"),
        ("a.csv", "clip\na.wav\n", "--run"),
        ("a.jsonl", "[1, 2]\n[1, 2\n", "line 2: this is not JSON"),
        ("a.jsonl", "[1, 2]\n[1, 2, 3]\n", "line 2, column 1: [1, 2, 3] has the shape [3]"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
)
def test_what_could_be_misread_is_named(name, text, cause):
    with pytest.raises(InputError) as raised:
        fed(name, text, "float[N,2] x")
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("d", "has no column 'd'; it has a, b"),
        ({"z": "a"}, "no input 'z'"),
        ({"x": "a"}, "1 column"),
    ],
)
def test_a_wrong_flag_is_named(columns, cause):
    with pytest.raises(InputError, match=cause):
        fed("a.csv", "a,b\n1,2\n", "float[N,2] x", columns=columns)


def test_a_fault_is_found_at_its_line():
    Path("a.csv").write_text("a,b,label\n1,2,0\n\n3,-4,1\n")
    text = "(float[1,2] x) => (float[1,2] y) { y = %s(x) }"
    parity = verify(parse(text % "Abs"), parse(text % "Relu"), inputs="a.csv")
    assert (parity.status, parity.failing_case) == ("failed", "a.csv, line 4")
    assert "The columns read from a.csv are a, b for x." in parity.notes


def test_first_rows_that_end_in_an_empty_cell_are_no_titles():
    text = "p,1,2,\nq,3,4,\nr,5,6,checked\ns,7,8,checked\n"
    assert fed("a.csv", text, "float[N,2] x") == {"x": [[1, 2], [3, 4], [5, 6], [7, 8]]}


def test_a_question_mark_is_a_missing_number():
    rows = fed("a.csv", "1.5,?,3\n4,5,6\n", "float[N,3] x")["x"]
    np.testing.assert_array_equal(rows, [[1.5, np.nan, 3], [4, 5, 6]])


def test_a_score_among_the_features_is_not_taken_for_the_label():
    text = "age,credit_score,income,{}\n30,700,5000,1\n40,650,4000,0\n"
    assert fed("a.csv", text.format("label"), "float[N,3] x")["x"][0] == [30, 700, 5000]
    with pytest.raises(InputError, match="--columns"):
        fed("a.csv", text.format("approved"), "float[N,3] x")
