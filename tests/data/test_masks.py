import io

import numpy as np
import pytest
from PIL import Image

from sedna_like.data import ImageFormat, Schema, load, partition_evenly
from sedna_like.data.readers.loading import read
from sedna_like.data.schema.agreement import agree, merged, mismatch
from sedna_like.data.schema.description import describe
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.store import open_store

SIZE = (16, 16)
VOC_COLOURS = [0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 756, 224, 224, 192]


def write(location, pictures, **options):
    for key, picture in pictures.items():
        content, form = io.BytesIO(), Image.registered_extensions()["." + key.rpartition(".")[2]]
        image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        image.save(content, form, **options)
        open_store(location).put(key, [content.getvalue()])
    return location


def photograph(number):
    """Return noise whose brightness tells its number."""
    return np.random.default_rng(number).integers(0, 40, (*SIZE, 3), "u1") + np.uint8(20 * number)


def top_rows(number):
    """Return a black and white mask whose count of white rows tells its number."""
    return np.uint8(255 * (np.indices(SIZE)[0] < number))


def stripes(*values, dtype="u1"):
    return np.repeat(np.array([values], dtype), len(values), axis=0)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


def classes_of(folder, *masks, suffix="png", **options):
    """Load square masks, and return the first row of each one's classes."""
    for number, mask in enumerate(masks):
        write(folder, {f"images/{number}.png": photograph(1), f"masks/{number}.{suffix}": mask})
    return load(folder, image_size=np.shape(masks[0])[:2], **options).y[:, 0].tolist()


def check_pairs(source, numbers):
    x, y = source
    assert (y.shape, y.dtype) == ((len(numbers), *SIZE), np.int16)
    assert sorted(rows := y[:, :, 0].sum(axis=1).tolist()) == numbers
    assert (x[:].mean(axis=(1, 2, 3)) * 255 / 20 - 1).round().tolist() == rows


LAYOUTS = [
    ("images/{}.png", "masks/{}.png", None),
    ("Images/scan {}.jpg", "Ground Truth/scan {}.png", None),
    ("imgs/{}.jpg", "masks/{}_mask.gif", None),
    ("image/img{}.png", "label/mask{}.png", None),
    ("images/{}.jpg", "annotations/trimaps/{}.jpg.png", None),
    ("JPEGImages/2007_{}.jpg", "SegmentationClass/2007_{}.png", None),
    ("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png", None),
    ("ISIC_Training_Input/ISIC_{}.jpg", "ISIC_Training_GroundTruth/ISIC_{}_segmentation.png", None),
    ("train/{}.png", "trainannot/{}.png", None),
    ("xrays/{}.png", "masks/{}.png", None),
    ("images/patient{}/1.png", "masks/patient{}/1.png", None),
    ("patient{}/images/1.png", "patient{}/masks/1.png", None),
    ("patient{}/ct.png", "patient{}/mask.png", None),
    ("segmentation/images/{}.png", "segmentation/masks/{}.png", None),
    ("benign/benign ({}).png", "benign/benign ({})_mask.png", None),
    ("{}_sat.jpg", "{}_mask.png", None),
    ("images/{}_training.tif", "1st_manual/{}_manual1.gif", "1st_manual"),
    ("{}.png", "{}_lungs.png", "lungs"),
]


@pytest.mark.parametrize(("image", "mask", "label"), LAYOUTS)
@pytest.mark.parametrize("numbers", [[3], [1, 2, 10]])
def test_each_image_gets_its_own_mask(tmp_path, image, mask, label, numbers):
    for number in numbers:
        pair = {image.format(number): photograph(number), mask.format(number): top_rows(number)}
        write(tmp_path, pair)
    check_pairs(load(tmp_path, label=label, image_size=SIZE), numbers)


@pytest.mark.parametrize("folder", ["{}/{}", "{1}_{0}"])
def test_splits_are_read_one_at_a_time(location, folder):
    for number, split in enumerate(("train", "val"), 1):
        write(location, {folder.format("images", split) + "/a.png": photograph(number)})
        write(location, {folder.format("masks", split) + "/a.png": top_rows(number)})
    with pytest.raises(InputError, match=r"both 'train', 'val'.* with --label masks"):
        load(location)
    images = f"{location}/{folder.format('images', 'val')}"
    check_pairs(load(images, label="masks", image_size=SIZE), [2])
    assert load(images).y is None


@pytest.mark.parametrize(
    "index", ["a 1.png b 1.png", "image,mask,\r\n,,\r\na 1.png,b 1.png,", '"a 1.png"\t"b 1.png"']
)
def test_an_index_may_list_pairs(location, index):
    write(location, {"a 1.png": photograph(4), "b 1.png": top_rows(4)})
    open_store(location).put("pairs.txt", [index.encode()])
    check_pairs(load(f"{location}/pairs.txt", image_size=SIZE), [4])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("a.png a.png\na.png cat", "line 2: some images have a mask, and others a label"),
        ("a.png a.npy", "'a.npy' is a file in a format that is not read"),
        ("a.png b.png", "line 1: there is no file"),
    ],
)
def test_a_wrong_index_of_pairs_is_explained(tmp_path, index, message):
    (write(tmp_path, {"a.png": photograph(1)}) / "pairs.txt").write_text(index)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "pairs.txt")


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        ("images/1 images/2", "masks/1", r"1 images have no mask \('images/2.png'\)"),
        ("images/1", "masks/2", "1 masks have no image"),
        ("a/1 a/2", "a/1_mask a/2_mask a/2_mask_1", "1 masks have no image"),
        ("scans/a scans/b", "masks/1 masks/2", "2 images have no mask"),
        ("images/1", "masks/1 labels/1", "2 masks have the same name.* with --label"),
        ("ct/1 ct/2", "lungs/1 lungs/2", "'lungs' seems to hold the masks .* --label 'lungs'"),
    ],
)
def test_masks_that_do_not_pair_are_never_a_class(tmp_path, images, masks, message):
    write(tmp_path, {f"{name}.png": photograph(1) for name in images.split()})
    write(tmp_path, {f"{name}.png": top_rows(1) for name in masks.split()})
    with pytest.raises(InputError, match=message):
        load(tmp_path)
    assert load(tmp_path, categories="label").y.dtype.kind == "U"


def test_the_masks_that_a_table_names_are_no_classes(tmp_path):
    (tmp_path / "pairs.csv").write_text("image,mask\na.png,a_mask.png\nb.png,b_mask.png")
    with pytest.raises(InputError, match=r"'mask' names image files.* as \.txt"):
        load(tmp_path / "pairs.csv", label="mask")


def test_label_picks_one_of_several_kinds_of_mask(tmp_path):
    masks = {"SegmentationClass/a.png": top_rows(2), "SegmentationObject/a.png": top_rows(9)}
    write(tmp_path, {"JPEGImages/a.jpg": photograph(2), **masks})
    check_pairs(load(tmp_path, label="SegmentationClass", image_size=SIZE), [2])


@pytest.mark.parametrize(
    "classes", [("mask", "nomask"), ("with_mask", "without_mask"), ("face", "mask"), ("0", "1")]
)
def test_photographs_of_masks_stay_a_class(tmp_path, classes):
    write(tmp_path, {f"{name}/{n}_boy.png": photograph(n) for name in classes for n in (1, 2)})
    assert load(tmp_path, label="y").y[::2].tolist() == list(classes)


@pytest.mark.parametrize(
    ("masks", "classes"),
    [
        ([stripes(0, 255), stripes(0, 0)], [[0, 1], [0, 0]]),
        ([stripes(0, 1, dtype=bool)], [[0, 1]]),
        ([stripes(0, 65535, dtype="u2")], [[0, 1]]),
        ([np.dstack([stripes(0, 255)] * 3)], [[0, 1]]),
        ([stripes(0, 7), stripes(3, 3)], [[0, 7], [3, 3]]),
        ([stripes(2, 255), stripes(0, 255)], [[2, 255], [0, 255]]),
        ([stripes(*range(0, 150, 2))], [[*range(0, 150, 2)]]),
        ([with_palette(stripes(0, 2, 255), VOC_COLOURS)], [[0, 2, 255]]),
        ([with_palette(stripes(0, 255), VOC_COLOURS)], [[0, 255]]),
        ([with_palette(stripes(0, 1), [255] * 3 + [0] * 3)], [[1, 0]]),
        ([np.dstack([stripes(0, 0), stripes(0, 255)])], [[0, 1]]),
        ([np.dstack([stripes(255, 255), stripes(0, 255)])], [[0, 1]]),
    ],
)
def test_values_with_one_meaning_become_class_numbers(tmp_path, masks, classes):
    assert classes_of(tmp_path, *masks) == classes


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_a_tiff_of_32_bits_may_hold_class_numbers(tmp_path, dtype):
    assert classes_of(tmp_path, stripes(-1, 0, 3, dtype=dtype), suffix="tif") == [[-1, 0, 3]]
    with pytest.raises(InputError, match="such as fractions"):
        classes_of(tmp_path, stripes(0, 0.5, dtype="f4"), suffix="tif")


def test_a_jpeg_is_read_only_in_black_and_white(tmp_path):
    disc = np.hypot(*(np.indices((32, 32)) - [[[2]], [[15]]])) < 9
    assert classes_of(tmp_path, np.uint8(255 * disc), suffix="jpg") == [disc[0].tolist()]
    for level in (2, 128):
        with pytest.raises(InputError, match="Export the masks again as PNG"):
            classes_of(tmp_path, np.uint8(level * disc), suffix="jpg")


RED_AND_GREEN = np.uint8([[[255, 0, 0], [0, 255, 0]]] * 2)
RENUMBERED = [
    with_palette(stripes(0, 1), [255, 0, 0, 0, 255, 0]),
    with_palette(stripes(0, 1), [0, 255, 0, 255, 0, 0]),
]


@pytest.mark.parametrize(
    ("masks", "message", "mask_values", "classes"),
    [
        ([stripes(0, 128, 255)], "values 0,128,255$", [0, 64, 128, 255], [[0, 2, 3]]),
        ([stripes(0, 85, 255)], "values 0,85,255$", "0,85", [[0, 1, 255]]),
        ([stripes(*range(256))], "0-127,128-255$", "0-127,128-255", [[0] * 128 + [1] * 128]),
        ([stripes(0, 1), stripes(0, 255)], "If white is class 1", "0,1-255", [[0, 1], [0, 1]]),
        ([RED_AND_GREEN], "'#00ff00,#ff0000'$", "#000000,#FF0000,#00ff00", [[1, 2]]),
        (RENUMBERED, "index 0 has one colour", "#ff0000,#00ff00", [[0, 1], [1, 0]]),
    ],
)
def test_values_with_two_meanings_need_mask_values(tmp_path, masks, message, mask_values, classes):
    with pytest.raises(InputError, match=message.replace("$", r"\.$")):
        classes_of(tmp_path, *masks)
    assert classes_of(tmp_path, *masks, mask_values=mask_values) == classes


@pytest.mark.parametrize(
    ("mask_values", "message"),
    [
        ("0,1", r"0\.png has the values 9, which `mask_values` lacks"),
        ("0-9,9", "repeats a value"),
        ("red", "Give one entry for each class"),
    ],
)
def test_wrong_mask_values_are_explained(tmp_path, mask_values, message):
    with pytest.raises(InputError, match=message):
        classes_of(tmp_path, stripes(0, 9), mask_values=mask_values)


@pytest.mark.parametrize("size", [(3, 5), (7, 7), (50, 37)])
def test_a_resized_mask_gains_no_class_and_stays_on_its_image(tmp_path, size):
    mask = np.kron(np.uint8([[0, 9, 0], [9, 0, 0]]), np.ones((10, 8), "u1"))
    write(tmp_path, {"images/a.png": mask * 28, "masks/a.png": mask})
    x, y = load(tmp_path, image_size=size, channels=1)
    assert np.unique(y).tolist() == [0, 9]
    assert (y[x[:][..., 0] > 0.7] == 9).all()
    assert (y[x[:][..., 0] < 0.3] == 0).all()


def test_a_mask_must_have_its_upright_images_proportions(tmp_path):
    tags = Image.Exif()
    tags[274] = 6  # on its side
    write(tmp_path, {"images/a.jpg": np.zeros((20, 30), "u1")}, exif=tags)
    assert len(load(write(tmp_path, {"masks/a.png": np.zeros((15, 10), "u1")}))) == 1
    with pytest.raises(InputError, match="is 30 wide and 20 high, but the image"):
        load(write(tmp_path, {"masks/a.png": np.zeros((20, 30), "u1")}))


def test_masks_take_a_trained_models_size_and_are_partitioned_with_their_images(tmp_path):
    for number in (1, 2):
        write(tmp_path, {f"{number}.png": photograph(number), f"{number}_gt.png": top_rows(number)})
    source = read(tmp_path, ReadingSettings(), Schema(images=ImageFormat((*SIZE, 3), (0, 1))))
    for part in partition_evenly(source, 2):
        check_pairs(part, [int(part.x.locations[0][-5])])


def test_drawings_in_a_class_that_is_named_like_masks_have_two_readings(tmp_path):
    names = [f"{name}/{n}.png" for name in ("good", "missing_label") for n in (1, 2)]
    write(tmp_path, dict.fromkeys(names, top_rows(3)))
    with pytest.raises(InputError, match=r"with --label.* --categories label"):
        load(tmp_path)
    assert load(tmp_path, categories="label").y.shape == (4,)
    assert load(tmp_path, label="missing_label", image_size=SIZE).y.shape == (2, *SIZE)


def site_with(folder, values, mask_values=()):
    write(folder, {"images/a.png": photograph(1), "masks/a.png": stripes(*values)})
    return load(folder, image_size=SIZE, mask_values=mask_values)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (([0, 128, 255], "0,128,255"), ([0, 255],)),
        (([0, 1, 2, 255],), ([0, 255],)),
        (([0, 255],), ([0, 7],)),
        (([0, 64, 128], "0,64,128"), ([0, 128], "0,128")),
    ],
)
def test_masks_in_which_one_value_could_be_two_classes_do_not_meet(tmp_path, usual, odd):
    ours, other = site_with(tmp_path / "a", *usual), site_with(tmp_path / "b", *odd)
    sites = {"a": describe(other), "b": describe(ours), "c": describe(ours)}
    for schema in (agree(sites), agree({"relay": merged(sites)})):
        assert mismatch(sites["b"], schema) is None
        assert "the same --mask-values" in mismatch(sites["a"], schema)
    with pytest.raises(InputError, match="The validation masks are read as"):
        describe(ours, other)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (([0, 0],), ([0, 255],)),
        (([0, 1],), ([0, 2, 255], "0,1,2")),
        (([0, 255], "0, 255"), ([0, 255],)),
        (([0, 255], "0,128,255"), ([0, 128], "0,128,255")),
    ],
)
def test_masks_with_one_meaning_fit_whichever_classes_they_lack(tmp_path, first, second):
    a, b = site_with(tmp_path / "a", *first), site_with(tmp_path / "b", *second)
    schema = agree({"a": describe(a), "b": describe(b)})
    assert schema.images.masks == describe(a, b).images.masks == b.x.format.masks != ""
    assert [mismatch(describe(site), schema) for site in (a, b)] == [None, None]


def test_masks_are_read_by_the_list_that_their_model_was_trained_with(tmp_path):
    schema = agree({"a": describe(site_with(tmp_path, [0, 255], "0,128,255"))})
    assert np.unique(read(tmp_path, ReadingSettings(), schema).y).tolist() == [0, 2]
