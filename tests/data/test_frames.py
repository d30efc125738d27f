import numpy as np
import pytest
from PIL import Image

from sedna_like.data import DataSource, ImageFormat, Schema, load
from sedna_like.data.images import as_frames, detached
from sedna_like.data.schema.encoding import conform
from sedna_like.errors import InputError

SCHEMA = Schema(images=ImageFormat((4, 6, 3), (-1.0, 1.0)))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((4, 6, 3), "u1"), ((4, 6), "u1"), ((30, 20, 3), "u1")),
        *(((30, 20, 4), "u1"), ((30, 20), "u1"), ((30, 20), "u2")),
    ],
)
def test_every_form_of_an_image_gives_what_training_read(tmp_path, shape, dtype, channels):
    frame = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    path = tmp_path / "a.png"
    Image.fromarray(frame).save(path)
    trained_on = load(tmp_path, image_size=(4, 6), channels=channels, pixel_range=(-1, 1)).x
    schema = Schema(images=trained_on.format)
    with Image.open(path) as opened:
        forms = [frame, path, str(path), path.read_bytes(), opened]
        for batch in (frame[None], path, np.array([str(path)]), *([each] for each in forms)):
            assert schema.transform(batch).tobytes() == trained_on[:].tobytes()
        assert (schema.transform(forms) == trained_on[0]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_an_open_photograph_is_turned_upright_like_its_file(tmp_path, suffix):
    path, tags = tmp_path / f"a.{suffix}", Image.Exif()
    tags[274] = 3  # upside down
    Image.fromarray(np.repeat(np.uint8([0, 255]), 128).reshape(16, 16)).save(path, exif=tags)
    with Image.open(path) as opened:
        inputs = SCHEMA.transform([path, opened, opened, *detached(as_frames([opened]))])
    assert inputs[:, [0, -1], 0, 0].round().tolist() == [[1, -1]] * 4


def test_floats_are_in_the_models_range_whatever_their_neighbours():
    grey = np.full((4, 6, 3), 0.2, np.float32)
    assert SCHEMA.transform(grey[None]).tobytes() == grey.tobytes()
    mixed = SCHEMA.transform([np.full((4, 6, 3), 255, np.uint8), np.full((9, 9, 3), 0.2)])
    np.testing.assert_allclose(mixed.mean(axis=(1, 2, 3)), [1, 0.2], 1e-6)
    assert SCHEMA.transform([np.zeros((9, 9), "u1"), grey + 0.001])[1].tobytes() == (
        (grey + 0.001).tobytes()
    )


def test_arrays_are_trained_on_as_they_will_be_served():
    frames = np.full((2, 4, 6, 3), 255, np.uint8)
    assert (conform(DataSource(frames, [0, 1]), SCHEMA).x == 1).all()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.full((1, 4, 6, 3), 200.0), "float64 from 200 to 200, but the model's are 4x6x3"),
        (np.full((1, 9, 9, 3), 200), "int64 from 200"),
        (np.full((1, 4, 6, 3), np.nan), "from nan"),
        (np.zeros((4, 6, 3), "u1"), "a single image"),
        (np.zeros((4, 6), "u1"), "a single image"),
        (np.zeros((1, 3, 9, 9), "u1"), "1, 3 or 4 channels"),
        ([Image.new("F", (2, 2))], "32-bit"),
        (["absent.png"], "No such file"),
        ([b"text"], "not an image"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(batch, message):
    with pytest.raises(InputError, match=message):
        SCHEMA.transform(batch)
