import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, TiffImagePlugin

from sedna_like.data import ImageFormat, Schema, load
from sedna_like.data.images import explaining_channel_order
from sedna_like.data.schema.agreement import agree, mismatch
from sedna_like.data.schema.description import describe
from sedna_like.data.schema.encoding import conform
from sedna_like.errors import InputError
from sedna_like.storage.store import open_store


def encoded(colour, mode="RGB", form="PNG"):
    content = io.BytesIO()
    Image.new(mode, (8, 6), colour).save(content, form)
    return content.getvalue()


def fill(location, contents):
    for key, content in contents.items():
        open_store(location).put(key, [content])
    return location


PETS = {"dog/a b.PNG": encoded("red"), "cat/old/1.bmp": encoded("blue", form="BMP")}


def test_a_folder_gives_images_by_class(location, caplog):
    litter = {"cat/.DS_Store": b"", "cat/._1.png": b"", "dog/Thumbs.db": b"", "notes.doc": b""}
    x, y = load(fill(location, PETS | litter), image_size=(2, 3), pixel_range=(-1, 1))
    assert (x.shape, y.tolist()) == ((2, 2, 3, 3), ["cat", "dog"])
    assert x[np.array([1, 0])][:, 0, 0].tolist() == [[1, -1, -1], [-1, -1, 1]]
    assert x.subset([1])[:].tolist() == x[1:].tolist()
    assert (x[:].dtype, x[0].shape) == (np.float32, (2, 3, 3))
    assert "left out files that are not images: 'notes.doc'" in caplog.text


@pytest.mark.parametrize(
    ("index", "labels"),
    [
        ("dog/a b.PNG 1\r\n\r\ncat\\old\\1.bmp\t0", [1, 0]),
        ('"dog/a b.PNG" big dog\n./cat/old/1.bmp cat\n', ["big dog", "cat"]),
    ],
)
def test_an_index_gives_images_from_its_own_folder(location, index, labels):
    fill(location, PETS | {"train.txt": index.encode("utf-8-sig")})
    x, y = load(f"{location}/train.txt", image_size=(1, 1), pixel_range=(0, 255))
    assert (x[:].ravel().tolist(), y.tolist()) == ([255, 0, 0, 0, 0, 255], labels)


@pytest.mark.parametrize(
    ("colour", "mode"), [(51, "L"), (13107, "I;16"), ((51, 51, 51, 255), "RGBA"), ((51, 9), "LA")]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_depth_comes_out_in_the_stated_range(tmp_path, colour, mode, channels):
    fill(tmp_path, {"a/1.png": encoded(colour, mode)})
    pixels = load(tmp_path, image_size=(2, 2), channels=channels).x[0]
    np.testing.assert_allclose(pixels, np.full((2, 2, channels), 0.2), rtol=1e-6)


def test_a_pgm_of_16_bits_comes_out_in_the_stated_range(tmp_path):
    (tmp_path / "1.pgm").write_bytes(b"P5 1 1 65535 " + (13107).to_bytes(2))
    assert load(tmp_path, image_size=(1, 1), channels=1).x[0].item() == pytest.approx(0.2)


def test_a_photograph_is_turned_upright(tmp_path):
    image = Image.fromarray(np.array([[0, 255]], np.uint8))
    exif = image.getexif()
    exif[0x0112] = 3  # upside down
    image.save(tmp_path / "1.png", exif=exif)
    assert load(tmp_path, image_size=(1, 2), channels=1).x[0].ravel().tolist() == [1, 0]


def test_an_image_is_read_only_when_it_is_used(tmp_path):
    source = load(fill(tmp_path, PETS | {"dog/z.jpg": b"not an image"}))
    source = conform(source, agree({"a": describe(source)}))
    assert source.x[:2].shape == (2, 224, 224, 3)
    with pytest.raises(InputError, match=r"z.jpg: it is not an image"):
        source.x[2]


@pytest.mark.parametrize("side", [10_000, 100_000])
def test_an_enormous_image_is_refused_by_its_header(tmp_path, side):
    png = bytearray(encoded("red"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(InputError, match="more than 80,000,000 pixels"):
        load(fill(tmp_path, {"a/1.png": bytes(png)}))


@pytest.mark.parametrize(
    ("contents", "name", "message"),
    [
        ({"a.csv": b""}, "", "holds no images"),
        (PETS | {"1.png": b""}, "", "outside any class"),
        (PETS | {"cat/2.HEIC": b""}, "", "not read: 'cat/2.HEIC'"),
        (PETS | {"bird/1.xyz": b""}, "", "not read: 'bird/1.xyz'"),
        (PETS | {"i.txt": b"cat/old/1.bmp 1.1\ncat/old/1.bmp 1.10"}, "i.txt", "in two ways"),
        ({"i.txt": b"\nno.png cat"}, "i.txt", "line 2: there is no file"),
        ({"i.txt": b"a\tb\n1\t2"}, "i.txt", "If the file is a table"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, contents, name, message):
    with pytest.raises(InputError, match=message):
        load(fill(tmp_path, contents) / name)


def test_sites_must_share_a_size_and_a_range(tmp_path):
    fill(tmp_path, PETS)
    schema = agree({"a": describe(load(tmp_path, image_size=(4, 4)))})
    other = load(tmp_path, image_size=(4, 4), pixel_range=(0, 255))
    assert schema.input_shape == (4, 4, 3)
    assert mismatch(describe(other), schema) == (
        "its images are 4x4x3 with pixels from 0 to 255, but the job's are 4x4x3 with pixels "
        "from 0 to 1"
    )
    assert schema.transform(other)[:].max() == 1


@pytest.mark.slow
def test_keras_trains_on_images_a_batch_at_a_time(tmp_path, monkeypatch):
    import keras

    from sedna_like import KerasEstimator
    from sedna_like.data.images import Images

    class Pets(KerasEstimator):
        def build(self):
            layers = [keras.Input((2, 2, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
            model = keras.Sequential(layers)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"])
            return model

    fill(tmp_path, {f"{c}/{i}.png": encoded(c) for c in ("red", "blue") for i in range(150)})
    source = load(tmp_path, image_size=(2, 2))
    source = conform(source, agree({"a": describe(source)}))
    taken, take = [], Images.__getitem__
    monkeypatch.setattr(Images, "__getitem__", lambda x, rows: taken.append(rows) or take(x, rows))
    estimator = Pets()
    estimator.train(source, batch_size=2)
    assert estimator.evaluate(source, batch_size=2)["accuracy"] == 1
    assert max(map(len, taken)) < len(source)


def test_train_and_test_folders_are_not_taken_for_classes(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "Test/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (1, 1)).save(tmp_path / name)
    with pytest.raises(InputError, match="'Test', 'train' would be read as classes"):
        load(tmp_path)
    assert load(tmp_path / "train").y.tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    "index", ["a, b.png,big dog\n", 'path,label\n"a, b.png","big dog"\n', "a, b.png ; big dog"]
)
def test_an_index_may_have_commas(tmp_path, index):
    fill(tmp_path, {"a, b.png": encoded("red"), "i.txt": index.encode()})
    assert load(tmp_path / "i.txt").y.tolist() == ["big dog"]


def test_an_image_that_a_link_shows_again_is_read_once(tmp_path):
    fill(tmp_path, PETS)
    for link, target in {"all": "dog", "dog/up": ".", "cat/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert load(tmp_path).y.tolist() == ["cat", "dog"]


def test_folders_that_hold_the_classes_are_not_taken_for_them(tmp_path):
    fill(tmp_path / "pets", PETS)
    with pytest.raises(InputError, match=r"'pets' would be read as classes, but .* 'cat', 'dog'"):
        load(tmp_path)
    assert load(tmp_path, categories="label").y.tolist() == ["pets", "pets"]
    with pytest.raises(InputError, match="'pets' would be read as classes"):
        load(fill(tmp_path, PETS))


def test_a_class_whose_name_is_not_utf_8_is_refused(tmp_path):
    with pytest.raises(InputError, match="is not UTF-8"):
        load(fill(tmp_path, {"K\udcf6ln/a.png": encoded("red")}))


def test_a_photograph_with_a_damaged_tag_is_turned_upright(tmp_path):
    image, tags, content = Image.new("L", (16, 8)), Image.Exif(), io.BytesIO()
    image.paste(255, (0, 0, 8, 8))
    tags.update({274: 6, 271: "maker"})
    image.save(content, "JPEG", exif=tags)
    fill(tmp_path, {"a.jpg": content.getvalue().replace(b"\x01\x0f\x00\x02", b"\x01\x07\x00\x02")})
    pixels = load(tmp_path, image_size=(2, 2), channels=1).x[0]
    assert pixels[..., 0].round().tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_every_orientation_is_undone(tmp_path, form):
    image, tags = Image.fromarray(np.uint8([[0, 1], [2, 3]])), Image.Exif()
    for tags[274] in range(1, 9):
        image.save(tmp_path / "a.png", form, exif=tags)
        x = load(tmp_path, image_size=(2, 2), channels=1, pixel_range=(0, 255)).x
        with Image.open(tmp_path / "a.png") as stored:
            assert x[0][..., 0].tolist() == np.asarray(ImageOps.exif_transpose(stored)).tolist()


@pytest.mark.parametrize("form", ["PNG", "GIF", "TIFF"])
@pytest.mark.parametrize(("strokes", "ground"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_strokes_on_a_transparent_ground_stay_visible(tmp_path, form, strokes, ground):
    pixels = np.zeros((1, 5, 4), np.uint8)
    pixels[0, [1, 3]] = [[level] * 3 + [255] for level in strokes]
    Image.fromarray(pixels).save(tmp_path / "a.png", form)
    x = load(tmp_path, image_size=(1, 5), channels=1, pixel_range=(0, 255)).x
    assert x[0].ravel().tolist() == [ground, strokes[0], ground, strokes[1], ground]


def test_partial_transparency_is_blended(tmp_path):
    Image.fromarray(np.uint8([[[0, 0], [0, 51], [0, 255]]])).save(tmp_path / "a.png")
    x = load(tmp_path, image_size=(1, 3), channels=1, pixel_range=(0, 255)).x
    assert x[0].ravel().tolist() == [255, 204, 0]


def save_pages(path, form):
    first, *rest = (Image.new("RGB", (8, 8), colour) for colour in ("white", "red", "blue"))
    first.save(path, form, save_all=True, append_images=rest)
    return path


@pytest.mark.parametrize("form", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_pages_is_refused(tmp_path, form):
    path, schema = (
        save_pages(tmp_path / "a.png", form),
        Schema(images=ImageFormat((1, 1, 3), (0, 1))),
    )
    with pytest.raises(InputError, match=r"a\.png has 3 pages or frames"):
        load(tmp_path)
    with Image.open(path) as opened:
        for frame in (path, path.read_bytes(), opened):
            with pytest.raises(InputError, match="has 3 pages or frames"):
                schema.transform([frame])
        assert schema.transform([opened.copy()]).min() == pytest.approx(1, abs=0.02)


def test_a_preview_is_no_page(tmp_path):
    save_pages(tmp_path / "camera.jpg", "MPO")
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "scanner.tif", new=True) as file:
        for is_preview, colour in enumerate(("white", "red")):
            Image.new("RGB", (8, 8), colour).save(file, "TIFF", tiffinfo={254: is_preview})
            file.newFrame()
    assert load(tmp_path).x[:].min() == 1


def test_a_tiff_with_a_fourth_band_is_refused(tmp_path):
    Image.new("RGBX", (2, 2)).save(tmp_path / "infrared.tif")
    with pytest.raises(InputError, match="has 4 channels"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("first", ["Identity", "BatchNorm2d", "ZeroPad2d"])
def test_the_line_that_the_error_names_makes_a_stock_convolution_work(channels, first):
    import torch
    from torch import nn

    images = torch.ones(2, 8, 10, channels)
    model = nn.Sequential(getattr(nn, first)(channels), nn.Conv2d(channels, 5, 3))
    with (
        pytest.raises(InputError, match="channels last") as raised,
        explaining_channel_order(images),
    ):
        model(images)
    exec(raised.value.shareable.partition("returns the model: ")[2], {"model": model})
    assert len(model(images).view(2, -1)) == 2
    # A model that fails for another reason keeps its own error.
    with pytest.raises(RuntimeError, match="to have 2 channels"), explaining_channel_order(images):
        nn.Conv2d(2, 5, 3)(images.movedim(-1, 1))


def test_large_photos_keep_their_pixels_in_later_epochs_and_follow_their_files(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 40, 50, 3), np.uint8)
    paths = [tmp_path / f"{number}.jpg" for number in range(5)]

    def expected():
        small = [Image.open(path).resize((5, 4), Image.Resampling.BILINEAR) for path in paths]
        return (np.array(small) * (1 / 255)).astype(np.float32)

    for path, pixels in zip(paths, noise, strict=False):
        Image.fromarray(pixels).save(path)
    x, _ = load(tmp_path, image_size=(4, 5))
    assert x[:].tolist() == x[:].tolist() == expected().tolist()
    Image.fromarray(noise[5]).save(paths[0])
    assert x[:].tolist() == expected().tolist()
    assert load(tmp_path, image_size=(2, 2)).x[0].shape == (2, 2, 3)
