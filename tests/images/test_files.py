"""From an image file to pixels, and from a message's parts to its text and images."""

from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from layaway.client import build_request
from layaway.shared import limits
from layaway.shared.errors import InvalidArgument
from layaway.shared.images import split_content, with_content
from layaway.shared.prefix_hashes import hash_prefixes
from layaway.v1 import generation_pb2 as pb
from layaway.worker.chat.messages import Message, Role
from layaway.worker.chat.template import ChatTemplate
from layaway.worker.images import ImageFile
from layaway.worker.tokens import common_prefix, image_tokens
from tests.support.pictures import data_url, declaring, noise, saved, shape, with_palette


def pixels(data):
    file = ImageFile.open(data, "tenant")
    values = file.pixels()
    assert values.shape == (file.height, file.width, 3)
    return values


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_each_format_gives_the_same_picture(format):
    values = pixels(shape("red", "circle", format))
    assert np.allclose([values[64, 256], values[0, 0]], [[255, 0, 0], [255, 255, 255]], atol=4)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    image, exif = Image.new("RGB", (64, 32), "blue"), Image.Exif()
    image.paste("red", (0, 0, 32, 32))
    exif[0x0112] = 6  # Its left edge is the top.
    values = pixels(saved(image, format, exif=exif))
    assert values.shape == (64, 32, 3)
    assert np.allclose([values[8, 16], values[56, 16]], [[255, 0, 0], [0, 0, 255]], atol=4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), [255, 255, 255]),
        (saved(Image.new("RGBA", (2, 2), (255, 0, 0, 128))), [255, 127, 127]),
        (saved(Image.new("LA", (2, 2), (0, 0))), [255, 255, 255]),
        (saved(Image.new("P", (2, 2), 0), "GIF", transparency=0), [255, 255, 255]),
        (saved(Image.new("I;16", (2, 2), 257 * 100)), [100, 100, 100]),
        (saved(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "JPEG"), [255, 0, 0]),
        (with_palette(PLTE=b"\1\2\3"), [1, 2, 3]),
    ],
    ids=["clear", "half clear", "grey", "palette", "16 bits", "CMYK", "opaque palette"],
)
def test_transparency_is_white_and_every_mode_becomes_rgb(data, expected):
    assert np.allclose(pixels(data)[0, 0], expected, atol=1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "isn't a PNG"),
        (b"Dear reader,", "isn't a PNG"),
        (saved(Image.new("RGB", (2, 2)), "TIFF"), "isn't a PNG"),
        (noise(0)[:4000], "truncated"),
        (shape("red", "circle", "JPEG")[:2000], "truncated"),
        (declaring(40_000, 25_000), "too many pixels; the limit is 52000000"),
        (declaring(8000, 8000), "64000000 pixels; the limit is 52000000"),
        (declaring(1, 201), "at most 200 times"),
        (bytes(limits.MAX_IMAGE_BYTES + 1), "the limit is 10485760"),
        (with_palette(), "damaged$"),
        (with_palette(PLTE=bytes(3), tRNS=bytes(300)), "damaged"),
        (with_palette(PLTE=bytes(3), tEXt=b"transparency\0some"), "damaged"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidArgument, match=cause):
        ImageFile.open(data, "tenant")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.Message(role="user", images=[pb.Image()] * 129), "129 images; the limit is 128"),
        (pb.Message(role="system", images=[pb.Image()]), "only a user's or a tool's"),
        (pb.Message(role="user", content="é", images=[pb.Image(offset=2)]), "within its content"),
    ],
)
def test_misplaced_images_are_refused(message, cause):
    with pytest.raises(InvalidArgument, match=cause):
        limits.check_generate(pb.GenerateRequest(messages=[message]))


@given(st.lists(st.tuples(st.text(), st.binary(max_size=2))), st.text(min_size=1))
def test_parts_keep_their_order(pairs, last):
    parts = [part for text, data in pairs for part in (text, pb.Image(data=data))] + [last]
    found = split_content(with_content(pb.Message(), parts))
    assert [getattr(part, "data", part) for part in found] == [
        getattr(part, "data", part) for part in parts if part != ""
    ]


def test_the_client_takes_an_image_as_a_path_as_bytes_or_as_a_data_url(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := noise(0))
    parts = [
        {"type": "image", "image": path},
        {"type": "text", "text": "Or"},
        {"type": "image", "image": data},
        {"type": "image_url", "image_url": {"url": data_url(data)}},
    ]
    [message] = build_request([{"role": "user", "content": parts}]).messages
    assert [(each.offset, each.data) for each in message.images] == [
        (0, data),
        (2, data),
        (2, data),
    ]
    for bad, cause in [(tmp_path / "b.png", "No such file"), ("https://a.test/b", "no address")]:
        with pytest.raises(InvalidArgument, match=cause):
            build_request([{"role": "user", "content": [{"type": "image", "image": bad}]}])


def test_prefix_hashes_part_at_the_first_image_that_differs():
    def hashes(*parts):
        request = pb.GenerateRequest(messages=[with_content(pb.Message(role="user"), parts)])
        return [each.hash for each in hash_prefixes(request, "tenant")]

    one, other = pb.Image(data=b"1"), pb.Image(data=b"2")
    first = hashes("See", one, "Why?")
    assert [a == b for a, b in zip(first, hashes("See", one, "How?"), strict=True)] == [1, 1, 0]
    assert [a == b for a, b in zip(first, hashes("See", other, "Why?"), strict=True)] == [1, 0, 0]


@given(st.integers(0, 15), st.integers(0, 20))
def test_a_common_prefix_has_all_of_an_image_or_none(differing, limit):
    ours = array("i", [1, 2, *image_tokens(b"a", 16), 3])
    assert common_prefix(ours, ours, limit) == (2 if 2 < limit < 18 else min(limit, 19))
    theirs = ours[:]
    theirs[2 + differing] ^= 1
    assert common_prefix(ours, theirs, 20) == common_prefix(ours[: 2 + differing], ours, 20) == 2


def test_a_template_that_reads_only_parts_is_given_parts():
    source = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    assert ChatTemplate(source, "", "").render([Message(Role.USER, "Hi")], [], True) == "Hi"
