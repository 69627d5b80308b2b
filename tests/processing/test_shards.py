import json
import pickle
import random
from pathlib import Path

import pytest
import yaml

import omniweave as ow
from tests.builders import chat
from tests.processing.shard_files import chatml_rows, files_of, write_tar


def assert_same_inputs(processor, dataset, rows):
    actual, expected = (processor.encode(list(each), add_generation_prompt=False) for each in (dataset, rows))
    assert actual.keys() == expected.keys()
    assert all(actual[key].equal(expected[key]) for key in expected)


def questions(dataset):
    return [row["messages"][0]["content"][0]["text"] for row in dataset]


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_shard_gives_the_inputs_of_its_loose_files(qwen_processor, media, tmp_path, protocol):
    rows = chatml_rows(media)
    dataset = ow.load_conversations(write_tar(tmp_path / "a.tar", files_of(rows, protocol=protocol)))
    assert_same_inputs(qwen_processor, dataset, rows)
    if protocol > 2:
        assert Path(dataset.cache_files[0]["filename"]).stat().st_size < 10_000 < (tmp_path / "a.tar").stat().st_size


def test_a_shard_as_tar_writes_a_folder(qwen_processor, media, tmp_path):
    """In no order, under a folder, with a file per image and the litter of macOS."""
    names = ["wide.png", "tall.jpg", "small.png"]
    row = chat("<image><image><image>", "Three.", images=[str(media / each) for each in names])
    files = [
        (f"./v1.0/a.{number}{name[-4:]}", (media / name).read_bytes())
        for number, name in zip((1, 2, 10), names, strict=True)
    ]
    files += [("./v1.0/a.json", json.dumps({"conversations": row["messages"]}).encode("utf-8-sig"))]
    files += [
        ("./v1.0/._a.json", b"\0"),
        ("./v1.0/.DS_Store", b"\0"),
        ("./v1.0/b.json", json.dumps(chat("Q", "A")).encode()),
    ]
    random.Random(0).shuffle(files)
    write_tar(tmp_path / "shards/a.tar", files)
    dataset = sorted(ow.load_conversations(tmp_path / "shards"), key=lambda row: -len(row["messages"][0]["content"]))
    assert_same_inputs(qwen_processor, dataset, [row, chat("Q", "A")])


@pytest.mark.parametrize("tag", ["", "<|audio_1|>", "<so_embedding>"])
def test_a_clip_needs_no_tag_of_ours(qwen_processor, media, tmp_path, tag):
    row = chatml_rows(media)[4]
    stored = json.loads(json.dumps(row).replace("<audio>", tag))
    assert_same_inputs(qwen_processor, ow.load_conversations(write_tar(tmp_path / "a.tar", files_of([stored]))), [row])


def test_field_map_splits_and_exclusions(tmp_path):
    for shard in range(4):
        samples = {f"{shard}{each}": {"talk": [chat(f"{shard}{each}", "A")["messages"]]} for each in "ab"}
        write_tar(
            tmp_path / f"s/{shard}.tar",
            [(f"{key}.meta.json", json.dumps(each).encode()) for key, each in samples.items()],
        )
    (meta := tmp_path / ".nv-meta").mkdir()
    (meta / "dataset.yaml").write_text(
        yaml.dump({"field_map": {"conversation": "txt,meta.json[talk][0]", "imgs": "jpgs"}})
    )
    splits = {"split_parts": {"train": ["s/{0..2}.tar"], "val": ["s/3.tar"], "test": []}}
    (meta / "split.yaml").write_text(yaml.dump(splits | {"exclude": ["s/1.tar", "s/2.tar/2a"]}))
    assert questions(ow.load_conversations(tmp_path)) == ["0a", "0b", "2b"]
    assert questions(ow.load_conversations(tmp_path, split="val")) == ["3a", "3b"]
    assert questions(ow.load_conversations(tmp_path / "s/{0,3}.tar")) == ["0a", "0b", "3a", "3b"]
    (meta / "split.yaml").write_text(yaml.dump(splits | {"exclude": ["s/1.tar", "s/2.tar/2b"]}))
    assert questions(ow.load_conversations(tmp_path)) == ["0a", "0b", "2a"]
    with pytest.raises(ow.DataError, match="no shards in the split 'test'; it has train, val"):
        ow.load_conversations(tmp_path, split="test")
    with pytest.raises(ow.DataError, match=r"4\.tar: no such file"):
        ow.load_conversations(tmp_path / "s/{0..4}.tar")
    (meta / "dataset.yaml").write_text("sample_loader: sample_loader.py:sample_loader")
    with pytest.raises(ow.DataError, match="`sample_loader` is never run"):
        ow.load_conversations(tmp_path)


def test_bad_samples_are_listed_and_no_pickle_runs(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    talk, frames = json.dumps(chat("<image>", "A")).encode(), [b"x"] * 3000
    causes = {
        pickle.dumps([Touches()]): "nothing that a pickle names is ever loaded",
        pickle.dumps([b"x"])[:-3]: "cannot be read",
        pickle.dumps(["a.png"]): "as bytes",
        pickle.dumps([frames] * 3000): "as bytes",
    }
    files = [
        (f"{n}.{suffix}", each) for n, bad in enumerate(causes) for suffix, each in (("json", talk), ("jpgs", bad))
    ]
    path = write_tar(tmp_path / "a.tar", [*files, ("4.jpg", b"x"), ("5.json", b"{")])
    with pytest.raises(ow.DataError) as raised:
        ow.load_conversations(path)
    expected = [*causes.values(), "no conversation", "not valid JSON"]
    for number, (line, cause) in enumerate(zip(str(raised.value).splitlines()[1:-1], expected, strict=True)):
        assert f"{path}, sample {number + 1} ({number}): " in line
        assert cause in line
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [0, 700, 1024, 1100])
def test_a_shard_that_is_cut_off_is_an_error(tmp_path, size):
    path = write_tar(tmp_path / "a.tar", files_of([chat("Q", "A")] * 3))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ow.DataError, match=r"a\.tar: .*(cut off|not a whole)"):
        ow.load_conversations(path)
