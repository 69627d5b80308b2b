import fractions
import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

import omniweave as ow
from omniweave.demo.data import write_video
from omniweave.processing import media
from tests.builders import chat


def test_exif_rotation_is_applied_in_header_and_pixels(shared):
    upright = np.asarray(media.decode_image(str(shared / "samples/exif/Landscape_1.jpg")), float)
    for orientation in (3, 6, 8):
        path = str(shared / f"samples/exif/Landscape_{orientation}.jpg")
        assert media.image_size(path) == upright.shape[:2]
        # The files differ by a printed number, so the scene is compared with its own mirror images.
        errors = [np.abs(np.flip(media.decode_image(path), axes) - upright).mean() for axes in ((), 0, 1, (0, 1))]
        assert errors[0] < min(errors[1:]) / 5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_header_agrees_with_the_pixels_of_a_sideways_image(format):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(buffer, format, exif=exif)
    assert media.image_size(buffer.getvalue()) == media.decode_image(buffer.getvalue()).size[::-1] == (30, 10)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "seen"),
    [
        ("L", 90, "PNG", (90, 90, 90)),
        ("I;16", 257 * 90, "PNG", (90, 90, 90)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "TIFF", (255, 0, 0)),
        ("RGB", (0, 0, 255), "GIF", (0, 0, 255)),
        ("P", (10, 200, 30), "PNG", (10, 200, 30)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16B", 257 * 90, "TIFF", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "WEBP", (255, 255, 255)),
    ],
)
def test_image_modes_give_what_is_seen(mode, colour, format, seen):
    Image.new(mode, (4, 4), colour).save(buffer := io.BytesIO(), format)
    assert media.decode_image(buffer.getvalue()).getpixel((1, 1)) == seen


def write_audio(path, codec, rate, channels, layout, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        for start in range(0, channels.shape[1], 1000):
            piece = np.ascontiguousarray(channels[:, start : start + 1000], np.float32)
            frame = av.AudioFrame.from_ndarray(piece, format="fltp", layout=layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return str(path)


@pytest.mark.parametrize(
    ("file", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "stereo"),
        ("a.wav", "pcm_s24le", 96_000, "5.1"),
        ("a.wav", "pcm_s16le", 22_254, "stereo"),
        ("a.wav", "pcm_s32le", 32_000, "stereo"),
        ("a.wav", "pcm_f64le", 11_025, "stereo"),
        ("a.wav", "pcm_mulaw", 8000, "stereo"),
        ("100%d.flac", "flac", 44_100, "5.1"),
        ("a.mp3", "libmp3lame", 44_100, "mono"),  # PyAV 19 fails to encode more
        ("a.ogg", "libopus", 48_000, "stereo"),
        ("a.m4a", "aac", 22_050, "stereo"),
    ],
)
def test_audio_formats_give_the_same_tone_at_the_promised_length(tmp_path, file, codec, rate, layout):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(1.5 * rate)) / rate)
    path = write_audio(
        tmp_path / file, codec, rate, np.stack([tone] * {"mono": 1, "stereo": 2, "5.1": 6}[layout]), layout
    )
    samples = media.decode_audio(path, 16_000)
    assert len(samples) == media.audio_header(path).samples_at(16_000) == pytest.approx(24_000, abs=800)
    assert np.abs(np.fft.rfft(samples[4000:20_000])).argmax() == 440
    assert samples[4000:20_000].std() == pytest.approx(tone.std(), rel=0.06)


def test_an_mp3_with_no_length_in_its_header_and_a_tag_that_is_not_utf8(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.2, (1, 35 * 8000))
    path = write_audio(tmp_path / "a.mp3", "libmp3lame", 8000, noise, "mono", write_xing="0", id3v2_version="0")
    with open(path, "ab") as file:
        file.write(b"TAG" + "제목".encode("cp949").ljust(125, b"\0"))
    samples = media.decode_audio(path, 8000)
    assert len(samples) == media.audio_header(path).samples == pytest.approx(35 * 8000, abs=2400)
    assert samples[-8000:-4000].std() > 0.1


def test_a_wav_that_was_piped_has_no_length_in_its_header(tmp_path):
    content = bytearray(media.encode_wav(np.full(9000, 0.25), 16_000))
    for place in (4, content.index(b"data") + 4):
        content[place : place + 4] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    for source in (str(tmp_path / "a.wav"), bytes(content)):
        np.testing.assert_array_equal(media.decode_audio(source, 16_000), np.full(9000, 0.25))


def test_the_start_of_a_clip_is_decoded_alone():
    samples = np.random.default_rng(0).uniform(-1, 1, 44_100 * 9)
    whole = media.decode_audio(media.encode_wav(samples, 44_100), 16_000)
    samples[-1] = np.nan  # an error, if it were reached
    np.testing.assert_allclose(
        media.decode_audio(media.encode_wav(samples, 44_100), 16_000, 31_999), whole[:31_999], atol=1e-6
    )


@pytest.mark.parametrize("name", ["qwen3_omni", "nemotron_omni"])
def test_a_clip_over_30_seconds_is_heard_whole(processor):
    tone = np.sin(np.arange(45 * 8000) * 0.3) * (np.arange(45 * 8000) > 40 * 8000)
    inputs = processor.encode([chat([{"type": "audio", "audio": {"array": tone, "sampling_rate": 8000}}])])
    mels = inputs["input_features"][0]
    by_time = (mels if len(mels) > mels.shape[1] else mels.T).amax(1)
    assert len(by_time) in (4500, 4501)
    assert by_time[4050:4450].min() > by_time[:3950].max()
    assert (inputs["input_ids"] == processor.audio_token_id).sum() in (585, 563)  # 13 and 12.5 a second


@pytest.mark.parametrize("name", ["qwen3_omni", "nemotron_omni"])
def test_a_list_of_frames_takes_its_times_from_its_rate(processor):
    frames = [Image.new("RGB", (64, 64), (shade,) * 3) for shade in (0, 100, 200)]
    inputs = processor.encode([chat([{"type": "video", "video": frames, "fps": 0.5}])])
    if "video_second_per_grid" in inputs:
        assert (inputs["video_second_per_grid"].tolist(), inputs["video_grid_thw"][0, 0]) == ([4], 2)
    else:
        assert "Frame 3 sampled at 4.00 seconds" in processor.decode(inputs["input_ids"][0])


def test_audio_arrays_may_have_channels_on_either_axis():
    stereo = np.random.default_rng(0).uniform(-1, 1, (2, 500))
    for array in (stereo, stereo.T, (stereo * 32767).astype(np.int16)):
        np.testing.assert_allclose(
            media.decode_audio(media.encode_wav(array, 16_000), 16_000), stereo.mean(0), atol=1e-4
        )


@pytest.mark.parametrize("file", ["v.mp4", "v.mkv", "v.avi", "v.ts"])
def test_chosen_frames_equal_those_of_a_full_decode(tmp_path, file):
    noise = np.random.default_rng(0).integers(0, 255, (32, 700, 3), np.uint8)
    write_video(path := tmp_path / file, np.stack([noise[:, start : start + 48] for start in range(600)]), 25)
    with av.open(str(path)) as container:
        everything = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    header = media.video_header(str(path))
    assert (len(header.timestamps), header.seconds) == (600, pytest.approx(24, abs=0.1))
    assert header.evenly_spaced_frames(48) == tuple(np.linspace(0, 599, 48).round().astype(int))
    for numbers in (header.evenly_spaced_frames(48), [3, 249, 250, 251, 598], [599]):
        for number, frame in zip(numbers, media.decode_frames(str(path), numbers), strict=True):
            np.testing.assert_array_equal(frame, everything[number])


def test_a_variable_rate_video_is_sampled_by_time_and_turned_upright(tmp_path):
    with av.open(path := str(tmp_path / "v.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10, options={"bf": "0"})
        stream.cctx.height, stream.cctx.width = 32, 64
        stream.set_display_rotation(-90)  # as a phone held upright records
        for stamp in (0, 1, 2, 3, 4, 50, 51):
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:, :32] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = stamp, fractions.Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    header = media.video_header(path)
    assert header.evenly_spaced_frames(4) == (0, 4, 4, 6)
    (frame,) = media.decode_frames(path, [0])
    assert header.size == frame.shape[:2] == (64, 32)
    assert frame[:30].min() > 200 > 50 > frame[34:].max()


def test_a_header_that_overstates_the_frames(tmp_path):
    write_video(
        path := tmp_path / "v.avi",
        np.arange(9, dtype=np.uint8)[:, None, None, None].repeat(16, 1).repeat(16, 2).repeat(3, 3) * 25,
        3,
    )
    content = bytearray(path.read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", content, content.index(chunk) + offset, 90)
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].frames == 90
    header = media.video_header(bytes(content))
    assert (len(header.timestamps), header.seconds) == (9, pytest.approx(3))
    frames = media.decode_frames(bytes(content), header.evenly_spaced_frames(3))
    assert [frame.mean() for frame in frames] == pytest.approx([0, 100, 200], abs=4)


def test_pixels_that_are_not_square_are_shown_stretched(tmp_path):
    with av.open(path := str(tmp_path / "v.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=10)
        stream.cctx.height, stream.cctx.width, stream.cctx.sample_aspect_ratio = 32, 32, fractions.Fraction(3, 2)
        container.mux([*stream.encode(av.VideoFrame(32, 32)), *stream.encode(None)])
    assert media.video_header(path).size == (32, 48)


@pytest.mark.parametrize("read", [media.image_size, media.require_audio_header, media.video_header])
def test_an_unreadable_file_is_named(tmp_path, read):
    (tmp_path / "junk").write_bytes(b"not media")
    for name in ("junk", "absent"):
        with pytest.raises(ow.DataError, match=f"cannot read .*{name}"):
            read(str(tmp_path / name))
