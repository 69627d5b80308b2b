"""ChatML shards made from rows with tags and media lists."""

import io
import json
import pickle
import tarfile
from pathlib import Path


def members_of(row, protocol=4):
    """One clip and one video file at most, as ChatML has it."""
    members = {"json": json.dumps(row["messages"]).encode()}
    if images := row.get("images"):
        members["jpgs"] = pickle.dumps([Path(each).read_bytes() for each in images], protocol)
    for video in row.get("videos", []):
        if isinstance(video, list):
            members["mp4s"] = pickle.dumps([[Path(each).read_bytes() for each in video]], protocol)
        else:
            members["mp4"] = Path(video).read_bytes()
    for clip in row.get("audios", []):
        members["wav"] = Path(clip).read_bytes()
    return members


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def files_of(rows, first=0, protocol=4):
    return [
        (f"{number:04}.{suffix}", content)
        for number, row in enumerate(rows, first)
        for suffix, content in members_of(row, protocol).items()
    ]


def chatml_rows(media):
    def chat(question, answer, **files):
        def paths(value):
            return list(map(paths, value)) if isinstance(value, list) else str(media / value)

        messages = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        return {"messages": messages} | {kind: paths(names) for kind, names in files.items()}

    return [
        chat("What is a list?", "A sequence."),
        chat("<image> or <image> or <image>?", "Both.", images=["wide.png", "tall.jpg", "wide.png"]),
        chat("<video>What moves?", "All of it.", videos=["silent.mp4"]),
        chat("<video>And here?", "Frames.", videos=[["small.png", "small.png", "small.png"]]),
        chat("<image><audio>Listen.", "A click.", images=["small.png"], audios=["short.wav"]),
        chat("<audio>Again.", "A hiss.", audios=["long.wav"]),
    ]
