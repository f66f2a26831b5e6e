import numpy as np
import pytest
import torch
from PIL import Image

from neuroevo import InputError
from neuroevo.data.images import common_shape, read_image, read_shape, visible_files


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    Image.fromarray(np.array([[0, 13107, 65535]], dtype=np.uint16)).save(path := tmp_path / f"a.{suffix}")
    assert read_shape(path) == (1, 1, 3)
    torch.testing.assert_close(read_image(path, (3, 1, 3)), torch.tensor([0, 0.2, 1]).expand(3, 1, 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_a_rotated_photograph_is_upright(tmp_path, suffix):
    pixels, exif = np.zeros((16, 32), dtype=np.uint8), Image.Exif()
    pixels[:, :16], exif[0x0112] = 255, 6  # a viewer turns it clockwise, so the left half is on top
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert read_shape(path) == (1, 32, 16)
    x = read_image(path, (1, 32, 16))
    assert x[0, :16].min() > 0.95 and x[0, 16:].max() < 0.05


def test_colour_modes_give_the_colours_shown(tmp_path):
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 255, 255, 0, 0])
    palette.putpixel((1, 0), 1)
    palette.save(tmp_path / "palette.png", transparency=0)
    Image.new("RGBA", (5, 9), (0, 0, 0, 51)).save(tmp_path / "alpha.png")
    Image.new("CMYK", (5, 9), (255, 0, 0, 0)).save(tmp_path / "cyan.tiff")
    assert read_image(tmp_path / "palette.png", (3, 1, 2))[:, 0].T.tolist() == [[1, 1, 1], [1, 0, 0]]
    torch.testing.assert_close(read_image(tmp_path / "alpha.png", (1, 2, 2)), torch.full((1, 2, 2), 0.8))
    assert read_image(tmp_path / "cyan.tiff", (3, 1, 1)).flatten().tolist() == [0, 1, 1]


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_file_is_named(tmp_path, share):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "half.jpg")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"half\.jpg"):
        read_image(path, (1, 8, 8))


def test_hidden_files_and_link_loops_are_skipped(tmp_path):
    for name in ["b/2.PNG", "a/deep/1.jpg", "a/._1.jpg", ".ipynb_checkpoints/1.png", "a/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    images = [path for path in visible_files(tmp_path) if path.suffix != ".txt"]
    assert images == [tmp_path / "a/deep/1.jpg", tmp_path / "b/2.PNG"]


def test_the_common_shape_is_the_median_within_a_limit():
    assert common_shape([(1, 28, 28)] * 2) == ((1, 28, 28), [])
    assert common_shape([(1, 10, 40), (3, 20, 30), (1, 900, 20)])[0] == (3, 20, 30)
    assert common_shape([(3, 3000, 4000)])[0] == (3, 168, 224)
    assert common_shape([(3, 3000, 4000)], [8, 6], 1)[0] == (1, 8, 6)
    with pytest.raises(InputError, match=r"task\.size"):
        common_shape([(1, 8, 8)], "8x8")


@pytest.mark.parametrize("size", [(9_000,) * 2, (13_000,) * 2, (13_500,) * 2, (1, 900_000), (900_000, 1)])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, size, recwarn):
    Image.new("1", size).save(path := tmp_path / "scan.png", compress_level=1)
    path.write_bytes(path.read_bytes()[:200])  # so that decoding it would fail in other words
    for read in (read_shape, lambda path: read_image(path, (1, 8, 8))):
        with pytest.raises(InputError, match=r"scan\.png: it has more than the limit of 80,000,000 pixels"):
            read(path)
    assert not recwarn


def test_a_size_past_the_limit_is_refused_before_any_image_is_stretched_to_it():
    with pytest.raises(InputError, match="the limit is 1,000,000"):
        common_shape([(3, 8, 8)], size=100_000)
