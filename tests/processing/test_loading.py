import base64
import gzip
import json
import unicodedata

import datasets
import pytest
from datasets.io.json import JsonDatasetReader
from datasets.io.parquet import ParquetDatasetReader
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import omniweave as ow
from omniweave.processing.conversation import Media
from omniweave.processing.files import read_rows
from omniweave.processing.loading import Rows
from tests.builders import chat, write_jsonl


def conversations(source):
    rows = Rows(ow.load_conversations(source))
    return [conversation for _, conversation in rows.read(range(len(rows)))]


ROWS = [chat("<image>뭐죠?", "Café.", images=["사진 1.png"]), chat("Hi", "Hello", "Bye", "Bye")]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("data.json", json.dumps(ROWS, indent=2).encode()),
        ("data.json", json.dumps(ROWS).encode("utf-8-sig")),
        ("data.json", LINES.encode()),
        ("data.JSONL", ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig")),
        ("data.jsonl.gz", gzip.compress(LINES.encode())),
        ("data.parquet", None),
    ],
)
def test_every_file_form_gives_the_same_rows_with_paths_beside_it(tmp_path, file, content):
    if content is None:
        datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / file)
    else:
        (tmp_path / file).write_bytes(content)
    loaded = conversations(tmp_path / file)
    assert loaded == conversations(write_jsonl(tmp_path / "clean.jsonl", ROWS))
    assert loaded[0].turns[0].parts == (Media("image", str(tmp_path / "사진 1.png")), "뭐죠?")


def test_a_large_json_array_is_read_in_pieces(tmp_path):
    rows = [chat(f"{number} é" * (1 + number % 900), "A", id=number * 1.5, ok=None) for number in range(1500)]
    (path := tmp_path / "data.json").write_text(text := json.dumps(rows, indent=1))
    assert len(text) > 5 * 2**20
    assert [row for _, row in read_rows(str(path))] == rows
    path.write_text(text.replace('"id": 2100.0', '"id": oops'))
    line = text[: text.index('"id": 2100.0')].count("\n") + 1
    with pytest.raises(ow.DataError, match=f"broken JSON at line {line}:"):
        ow.load_conversations(path)


@pytest.mark.parametrize("route", ["dataset", "parquet", "datasets json", "datasets stream"])
def test_rows_that_mix_strings_parts_and_tools_survive_arrow(tmp_path, route):
    call = {"type": "function", "function": {"name": "f", "arguments": {"city": "서울"}}}
    rows = [
        chat('"Quoted"', "42"),
        chat([{"type": "image", "image": "/a.png"}, {"type": "text", "text": "Q"}], "A"),
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]},
    ]
    path, expected = write_jsonl(tmp_path / "data.jsonl", rows), conversations(rows)
    if route == "datasets stream":
        stream = ow.load_conversations(JsonDatasetReader(path, streaming=True).read())
        assert [each for _, _, each in stream.read()] == expected
        return
    table = (
        datasets.Dataset.from_json(path)
        if "json" in route
        else datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    )
    table.to_parquet(tmp_path / "data.parquet")
    assert conversations(tmp_path / "data.parquet" if route == "parquet" else table) == expected


def test_tools_agree_across_dialects():
    tool, call = {"name": "f", "parameters": {"type": "object"}}, {"name": "f", "arguments": {"city": "서울"}}
    openai = [
        {"role": "developer", "content": "S"},
        {"role": "user", "content": "Q"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": call | {"arguments": json.dumps(call["arguments"])}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "assistant", "content": "Wet.", "reasoning_content": "So."},
    ]
    texts = "Q", json.dumps(call), "rain", "<think>\nSo.\n</think>\n\nWet."
    sharegpt = zip(("human", "function_call", "observation", "gpt"), texts, strict=True)
    swift = zip(("user", "tool_call", "tool_response", "assistant"), texts, strict=True)
    rows = [
        {"messages": openai, "tools": [{"type": "function", "function": tool}]},
        {
            "conversations": [{"from": role, "value": text} for role, text in sharegpt],
            "system": "S",
            "tools": json.dumps([tool]),
        },
        {
            "messages": [openai[0], *({"role": role, "content": text} for role, text in swift)],
            "tools": [json.dumps(tool)],
        },
    ]
    assert len({repr(each) for each in conversations(rows)}) == 1


def test_file_names_as_windows_and_macos_spell_them(tmp_path):
    (tmp_path / "imgs").mkdir()
    (image := tmp_path / "imgs" / unicodedata.normalize("NFD", "사진 é.png")).touch()
    data = write_jsonl(tmp_path / "data.jsonl", [chat("<image>", "A", images=["imgs\\사진 é.png"])])
    assert conversations(data)[0].media == [Media("image", str(image))]


@pytest.mark.parametrize("route", ["dataset", "stream", "parquet"])
@pytest.mark.parametrize(("kind", "file"), [("image", "wide.png"), ("audio", "short.wav"), ("video", "silent.mp4")])
def test_a_media_column_is_read_as_stored(media, tmp_path, kind, file, route):
    content, feature = (media / file).read_bytes(), getattr(datasets, kind.title())()
    columns = {"messages": [chat(f"<{kind}>Q", "A")["messages"]], kind: [{"bytes": content, "path": None}]}
    table = datasets.Dataset.from_dict(columns).cast_column(kind, feature)
    table.to_parquet(path := tmp_path / "data.parquet")
    if route == "stream":
        stream = ParquetDatasetReader(str(path), streaming=True).read()
        ((_, _, conversation),) = ow.load_conversations(stream).read()
        assert stream.features[kind].decode
    else:
        (conversation,) = conversations(table if route == "dataset" else path)
    assert conversation.media == [Media(kind, content)]


def test_several_files_a_glob_and_an_edited_file(tmp_path):
    files = [write_jsonl(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(ROWS)]
    assert conversations(files) == conversations(tmp_path / "*.jsonl")
    write_jsonl(tmp_path / "0.jsonl", ROWS)
    assert len(ow.load_conversations(files)) == 3


def test_dialects_agree():
    image, text = "/data/a.png", {"type": "text", "text": "Q"}
    dialects = [
        chat("<image>Q", "A", images=[image], id=7),
        chat([{"type": "image", "image": image}, text], [{"type": "text", "text": "A"}]),
        chat([{"type": "image"}, text], "A", images=[image]),
        chat([{"type": "image_url", "image_url": {"url": f"file://{image}"}}, text], "A"),
        chat([{"type": "image", "path": image, "text": None}, text | {"image": None, "audio": None}], "A"),
        {"conversations": [{"from": "Human", "value": "<image>Q"}, {"from": "GPT", "value": "A"}], "image": image},
    ]
    assert len(set(conversations(dialects))) == 1


def test_a_soundtrack_is_decided_per_video():
    video, audio = {"type": "video", "video": "/v.mp4"}, {"type": "audio", "audio": "/a.wav"}
    rows = [
        chat("<video><audio><video> <audio>", "A", videos=["/v.mp4"] * 2, audios=["/a.wav"] * 2),
        chat([video | {"use_audio_in_video": True}, video, {"type": "audio"}, video], "A"),
        chat([video | {"use_audio_in_video": False}, audio, video, audio], "A"),
    ]
    assert [[(each.kind, each.soundtrack) for each in row.media] for row in conversations(rows)] == [
        [("video", "/a.wav"), ("video", None), ("audio", None)],
        [("video", "/v.mp4"), ("video", "/v.mp4"), ("video", None)],
        [("video", None), ("audio", None), ("video", "/a.wav")],
    ]


def test_inline_media_and_dataset_columns(qwen_processor, media):
    path, clip = media / "wide.png", media / "short.wav"
    row = chat("<image><audio>Q", "A", images=[str(path)], audios=[str(clip)])
    encoded = [base64.b64encode(each.read_bytes()).decode() for each in (path, clip)]
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded[0]}"}},
        {"type": "input_audio", "input_audio": {"data": encoded[1], "format": "wav"}},
        {"type": "text", "text": "Q"},
    ]
    table = datasets.Dataset.from_list([row | {"audios": [{"bytes": clip.read_bytes(), "path": None}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    expected = qwen_processor.encode([row], False)
    for source in (table, [chat(parts, "A")], [row | {"images": [Image.open(path)], "audios": [clip.read_bytes()]}]):
        actual = qwen_processor.encode([ow.load_conversations(source)[0]], False)
        assert all(actual[key].equal(expected[key]) for key in expected)
    assert ow.PackingCallback(qwen_processor).pack(table).tokens == expected["input_ids"].numel()
    assert isinstance(table[0]["images"][0], Image.Image)


def test_tags_are_text_without_a_media_list_and_in_parts():
    plain, parts = conversations(
        [chat("<video> in HTML?", "<audio>"), chat([{"type": "text", "text": "<image>"}], "A")]
    )
    assert plain.media == parts.media == []


def test_all_bad_rows_are_listed_with_their_line(tmp_path):
    bad = {
        '{"messages": [': "broken JSON",
        json.dumps({"messages": [{"role": "robot", "content": "x"}]}): "unknown role 'robot'",
        json.dumps(chat("<image><image>", "A", images=["a.png"])): "more <image> tags than the 1",
        json.dumps(chat("Q", "A", images=["a.png"])): "lists 1 image file(s) but has 0",
        json.dumps(chat("<image>", "A", images=["https://example.invalid/a.png"])): "is a URL",
        json.dumps(chat("\ud83d", "A")): "half of a character pair",
        json.dumps({"text": "Q"}): "no list of `messages`",
        "[" * 100_000: "nested too deeply",
    }
    (path := tmp_path / "data.jsonl").write_text("\n".join([json.dumps(chat("Q", "A")), *bad]))
    with pytest.raises(ow.DataError) as raised:
        ow.load_conversations(path)
    for number, (line, cause) in enumerate(zip(str(raised.value).splitlines()[1:-1], bad.values(), strict=True), 2):
        assert f"{path}, line {number}: " in line
        assert cause in line


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no rows"), (b'[\n{"a": 1},\n]', "line 3"), ("[]".encode("utf-16"), "UTF-16"), (None, "no such")],
)
def test_an_unusable_file_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(ow.DataError, match=f"data.json.*{cause}"):
        ow.load_conversations(tmp_path / "data.json")


WORDS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "type",
        "user",
        "assistant",
        "text",
        "image",
        "video",
        "<image>",
        "tools",
        "tool_calls",
    ]
)
JSON = st.recursive(
    st.none() | st.integers() | WORDS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner),
)


@given(
    st.lists(
        st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]) | JSON, "content": JSON}), max_size=3
    ),
    JSON,
)
def test_any_row_is_refused_or_survives_being_stored(messages, images):
    row = {"messages": messages, "images": images}
    ((_, direct),) = Rows([row]).read([0])
    ((_, stored),) = Rows(ow.load_conversations([row], keep_bad_rows=True)).read([0])
    assert str(stored) == str(direct) if isinstance(direct, ow.DataError) else stored == direct
