"""Through a link that leaves the input, only models, weights and the hub's blobs are copied."""

import json
import os
from pathlib import Path

import onnx
import pytest

from onnxfuse.files import folders
from tests.files.models import agrees, changing, contents, link, posix_only, put

pytestmark = posix_only
SECRET, HASH = "made-up secret " * 600, "0123456789" * 4
REPOSITORY = "cache/models--a--b"


def leaks(top):
    return [name for name, data in contents(top).items() if "made-up secret" in repr(data)]


@pytest.mark.parametrize("output", ["out", "far/down/out", "in/best", "in"])
def test_links_stay_links_that_resolve(cli, output):
    changing("in/m.onnx")
    put("home/token", SECRET)
    put("in/.git/config", SECRET)
    os.mkfifo("home/pipe")
    link("home/loop", ".")
    link("step", "home/token")
    Path("locked").mkdir(mode=0o600)
    links = {
        "forbidden": "../locked/key",
        "unreachable": f"../{'x' * 300}",  # Even root cannot look there.
        "relative.txt": "../home/token",
        "sub/absolute.txt": Path("home/token").absolute(),
        "data": "../home",
        "chain": "relative.txt",
        "far-chain": "../step",
        "named.onnx": "../home/token",
        "folder.onnx": "../home",
        "dangling": "../unmounted/disk",
        "pipe": "../home/pipe",
        "up": "..",
        "git.txt": ".git/config",
    }
    for name, target in links.items():
        link(f"in/{name}", target)
    ends = {name: os.path.realpath(f"in/{name}") for name in links}
    said = cli(f"optimize in {output} --no-verify --report r.json")
    once = contents(output)
    assert {name: os.path.realpath(f"{output}/{name}") for name in links} == ends
    assert all(once[name].is_absolute() == ("absolute" in name) for name in links)
    assert leaks(output) == ([".git/config"] if output == "in" else [])
    assert set(json.loads(Path("r.json").read_bytes())["links"]) == set(links)
    assert all(name in said for name in links)
    cli(f"optimize in {output} --no-verify")
    assert contents(output) == once


def test_a_link_within_the_input_becomes_a_file(cli):
    changing("in/m.onnx")
    put("in/real/words.txt")
    link("in/words.txt", "real/words.txt")
    link("in/alias", Path("in/real").absolute())
    cli("optimize in out --no-verify")
    assert contents("out")["words.txt"] == contents("out")["alias/words.txt"] == b"made up"


def test_of_a_linked_folder_only_models_and_weights_are_copied(cli):
    Path("shared/weights").mkdir(parents=True)
    model = changing("shared/m.onnx", "weights/w.bin")
    for name in (".env", "weights/notes.txt", "data/rows.csv"):
        put(f"shared/{name}", SECRET)
    link("in/vae", "../shared")
    assert "vae/.env, vae/data, vae/weights/notes.txt" in cli("optimize in out")
    assert agrees("out/vae/m.onnx", model) and not leaks("out")
    assert Path("out/vae/data/rows.csv").read_text() == SECRET
    cli("verify in out")


def test_a_linked_data_set_is_not_held_to_the_limit(cli, monkeypatch):
    monkeypatch.setattr(folders, "MOST_FILES", 5)
    changing("in/m.onnx")
    for number in range(9):
        put(f"data/{number}.csv")
    link("in/data", "../data")
    cli("optimize in out --no-verify")
    assert contents("out")["data"] == Path("../data")


@pytest.mark.parametrize("content", [None, b"\x08\x07:\xff"])
def test_a_linked_model_that_is_gone_or_cut_short_is_an_error(cli, content):
    changing("in/m.onnx")
    link("in/other.onnx", "../other")
    if content:
        Path("other").write_bytes(content)
    assert "other.onnx" in cli("optimize in out", 2)


@pytest.mark.parametrize(
    ("home", "blob", "is_copied"),
    [
        (f"{REPOSITORY}/snapshots/1", f"{REPOSITORY}/blobs/ab", True),
        (f"{REPOSITORY}/snapshots/1", "cache/blobs/ab/cd", True),
        ("in", f"{REPOSITORY}/blobs/{HASH}", True),
        ("in", f"cache/blobs/01/{HASH}", True),
        ("in", f"{REPOSITORY}/blobs/token", False),
        ("in", "blobs/ab/token", False),
        ("in", f"registry/blobs/sha256/{HASH}", False),
        ("in", f"my--files/blobs/{HASH}", False),
        ("in", f"elsewhere/models--a--b/blobs/{HASH}", False),
        ("backup/snapshots/1", "backup/blobs/token", False),
        (f"{REPOSITORY}/snapshots/1", "cache/token", False),
        (f"{REPOSITORY}/snapshots/1", "other/blobs/ab/cd", False),
    ],
)
def test_only_the_blobs_of_the_hub_are_copied(cli, home, blob, is_copied):
    Path(REPOSITORY, "snapshots").mkdir(parents=True)
    changing(f"{home}/m.onnx")
    link(f"{home}/sub/vocab.txt", put(blob, SECRET).absolute())
    cli(f"optimize {home} out --no-verify")
    assert bool(leaks("out")) == is_copied and Path("out/sub/vocab.txt").read_text() == SECRET


@pytest.mark.parametrize("line", ["optimize in out", "optimize in/m.onnx out/m.onnx"])
@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("location", ["w.bin", "sub/token", "../store/blobs/cd/token"])
def test_weights_that_lead_to_a_private_file_are_refused(cli, line, location, is_linked):
    changing("m.onnx", "w.bin")
    model = onnx.load("m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    put("store/blobs/cd/token", SECRET)
    link("in/w.bin", "../store/blobs/cd/token")
    link("in/sub", "../store/blobs/cd")
    put("store/blobs/ab/m" if is_linked else "in/m.onnx").write_bytes(model.SerializeToString())
    if is_linked:
        link("in/m.onnx", "../store/blobs/ab/m")
    assert "is refused" in cli(line, 2) and not Path("out").exists()


def test_a_hidden_file_that_a_model_reads_is_not_rewritten(cli):
    model = changing("in/m.onnx", ".env")
    before = contents("in")[".env"]
    cli("optimize in in")
    assert contents("in")[".env"] == before and agrees("in/m.onnx", model)
    Path("in/.git").mkdir()
    changing("in/other.onnx", ".git/config")
    assert "is refused" in cli("optimize in out", 2)


def test_an_earlier_copy_gives_way_to_the_link(cli):
    changing("in/m.onnx")
    for name in ("same", "other"):
        link(f"in/{name}", put(f"home/{name}", SECRET).absolute())
    put("out/same", SECRET)
    put("out/other", "edited")
    cli("optimize in out --no-verify")
    assert not leaks("out") and contents("out")["other.old"] == b"edited"
    link("in/data", "../home")
    put("out/data/mine.csv")
    assert "move the folder away" in cli("optimize in out", 2)


def test_where_no_link_can_be_made_the_summary_says_so(cli, monkeypatch):
    def refuse(*_arguments, **_keywords):
        raise PermissionError

    changing("in/m.onnx")
    link("in/token", put("token", SECRET).absolute())
    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert "token is left out" in cli("optimize in out --no-verify")
    assert list(contents("out")) == ["m.onnx"]
