"""`--inputs` with texts, and pairs of them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxfuse import InputError, verify
from tests.support.feeds import read_feeds
from tests.support.networks import TOKENIZER, invented_cases, parse


def reader():
    return parse(
        """(int64[B,T] input_ids, int64[B,T] attention_mask) => (float[B,T] y) {
            rows = Gather(table, input_ids)
            kept = Cast <to = 1> (attention_mask)
            y = Mul(rows, kept)
        }""",
        table=np.arange(4.0),
    )


def text_feeds(folder, content, **options):
    (folder / "lines.txt").write_bytes(content)
    cases = invented_cases(reader(), folder, inputs=folder / "lines.txt", **options)
    return [{name: value.tolist() for name, value in case.feed.items()} for case in cases]


@pytest.fixture
def published(tmp_path):
    """A model's folder, with the configuration one folder up, as on the hub."""
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (tmp_path / "onnx" / "other").mkdir(parents=True)
    return tmp_path / "onnx"


@pytest.mark.parametrize(
    "text", ["red fox\ncafé\n", "\ufeffred fox\r\ncafé", "\n red fox \r\rcafé\t\n\n"]
)
def test_lines_become_a_padded_batch(text, published):
    wanted = {"input_ids": [[1, 2], [3, 0]], "attention_mask": [[1, 1], [1, 0]]}
    assert text_feeds(published, text.encode()) == [wanted]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("red\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("red".encode("utf-16-le"), "UTF-16"),
        (b" \n", "holds no text"),
        (b"red\n" * 100_001, "over the limit"),
    ],
    ids=["cp1252", "utf-16", "blank", "long"],
)
def test_a_bad_text_file_names_its_cause(content, cause, published):
    with pytest.raises(InputError, match=cause):
        text_feeds(published, content)


def test_a_tokenizer_elsewhere_is_named_by_its_flag(published):
    moved = (published.parent / "tokenizer.json").rename(published / "other" / "words.json")
    with pytest.raises(InputError, match="--tokenizer"):
        text_feeds(published, b"fox")
    assert text_feeds(published, b"fox", tokenizer=moved)[0]["input_ids"] == [[2]]


def test_a_missing_extra_gets_the_pip_command(published, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"pip install 'onnxfuse\[text\]'"):
        text_feeds(published, b"fox")


def matcher(output="float[B,1] y", types=((1,), (-1,))):
    """Its result for a token depends on the segment."""
    return parse(
        f"""(int64[B,T] input_ids, int64[B,T] attention_mask, int64[B,T] token_type_ids)
            => ({output}) {{
            words = Gather(table, input_ids)  segments = Gather(types, token_type_ids)
            both = Mul(words, segments)
            {output.split()[1]} = ReduceMean <axes = [1], keepdims = 0> (both)
        }}""",
        table=np.arange(4.0)[:, None],
        types=np.float32(types),
    )


def write(**files):
    for name, content in ({"tokenizer": TOKENIZER} | files).items():
        Path(f"{name}.json").write_text(json.dumps(content))


def fed(model, text, name="lines.txt", **options):
    Path(name).write_text(text, encoding="utf-8")
    (feed,) = read_feeds(model, name, **options)
    return {key: value.tolist() for key, value in feed.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "red\tred fox\nfox\tcafé\n"),
        ("a.tsv", "query\tdocument\tlabel\nred\tred fox\t1\nfox\tcafé\t0\n"),
        ("a.csv", "id,a,b,score\n7,red,red fox,0.5\n8,fox,café,1\n"),
        ("a.jsonl", '{"q": "red", "d": "red fox"}\n{"d": "café", "q": "fox"}\n'),
        ("a.jsonl", '["red", "red fox"]\n["fox", "café"]\n'),
    ],
)
def test_two_texts_are_a_pair_for_a_reranker_and_single_for_an_embedder(name, text):
    write()
    pairs = fed(matcher(), text, name)
    assert pairs["input_ids"] == [[1, 1, 2], [2, 3, 0]]
    assert pairs["token_type_ids"] == [[0, 1, 1], [0, 1, 0]]
    singles = fed(matcher("float[B,64] y"), text, name)
    assert singles["input_ids"] == [[1, 0], [1, 2], [2, 0], [3, 0]]
    assert not np.any(singles["token_type_ids"])


def test_a_fault_in_the_second_segment_is_found():
    write()
    Path("pairs.txt").write_text("red\tred fox\nfox\tred\n")
    options = {"inputs": "pairs.txt", "tokenizer": "tokenizer.json", "max_error": 0.05}
    found = [verify(matcher(), matcher(types=[[1], [t]]), **options) for t in (-1, 1)]
    assert [each.status for each in found] == ["passed", "failed"]
    assert any("as pairs" in note for note in found[0].notes)


def test_columns_for_one_input_are_a_pair_for_any_model():
    write()
    feed = fed(
        matcher("float[B,64] y"), "a,b\nred,fox\n", "a.csv", columns={"input_ids": ["b", "a"]}
    )
    assert feed["input_ids"] == [[2, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "code,mood,said\n" + "".join(f"c{n},red,red fox\n" for n in range(4)),
        "said,remark\nred fox,seen by me\n" + "red fox,\n" * 3,
        "author,text\n" + "Jo Doe,red fox\n" * 4,
    ],
)
def test_a_classifier_leaves_out_what_only_tells_of_a_text(text):
    write()
    assert fed(matcher("float[B,2] y"), text, "a.csv")["input_ids"] == [[1, 2]] * 4


def test_a_lone_pair_among_single_texts_is_refused():
    write()
    with pytest.raises(InputError, match="line 2 holds a tab"):
        fed(matcher(), "red\nred\tfox\nfox\n")


PADDING = {"strategy": "BatchLongest", "pad_id": 2, "pad_type_id": 0, "pad_token": "fox"}


@pytest.mark.parametrize(
    ("files", "options", "short"),
    [
        ({"tokenizer_config": {"pad_token": "red"}}, {}, [3, 1]),
        ({"special_tokens_map": {"pad_token": {"content": "fox"}}}, {}, [3, 2]),
        ({"config": {"pad_token_id": 1}}, {}, [3, 1]),
        ({"tokenizer_config": {"eos_token": "fox", "padding_side": "left"}}, {}, [2, 3]),
        ({"tokenizer": TOKENIZER | {"padding": PADDING | {"direction": "Left"}}}, {}, [2, 3]),
        ({"tokenizer_config": {"padding_side": "right"}}, {"last_token": True}, [0, 3]),
    ],
)
def test_padding_follows_the_configuration(files, options, short):
    write(**files)
    feed = fed(reader(), "red fox\ncafé", **options)
    assert feed["input_ids"] == [[1, 2], short]
    assert feed["attention_mask"][1] == [int(token == 3) for token in short]


def test_positions_start_behind_padding_on_the_left():
    write()
    model = parse(
        """(int64[B,T] input_ids, int64[B,T] attention_mask, int64[B,T] position_ids)
            => (int64[B,T] y) { y = Sum(input_ids, attention_mask, position_ids) }"""
    )
    feed = fed(model, "red fox red\nred fox", last_token=True)
    assert feed["position_ids"] == [[0, 1, 2], [0, 0, 1]]


def test_a_model_that_only_counts_its_mask_gets_no_padding_on_the_left():
    write(genai_config={})
    Path("a.txt").write_text("red fox\nfox\n")
    feeds = read_feeds(reader(), "a.txt", last_token=True)
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[1, 2]], [[2]]]


def test_a_text_is_cut_where_the_configuration_says():
    write(tokenizer_config={"model_max_length": 2, "truncation_side": "left"})
    assert fed(reader(), "red fox café")["input_ids"] == [[2, 3]]


def test_an_error_of_the_tokenizer_names_the_line():
    write(tokenizer=TOKENIZER | {"model": TOKENIZER["model"] | {"unk_token": "absent"}})
    with pytest.raises(InputError, match=r"line 2: .*tokenizer\.json fails"):
        fed(reader(), "red\nunheard")
