import pytest
import torch
from neuroevo.tasks import image_folder
from PIL import Image

from neuroevo import InputError
from neuroevo.data.images import read_image


@pytest.fixture
def folder(tmp_path):
    def make(names):
        for number, name in enumerate(names.split()):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            image = Image.effect_noise((6 + number % 3, 8), 60).convert(("L", "RGB", "P")[number % 3])
            image.save(tmp_path / name, "PNG")
        return tmp_path

    return make


def test_folders_are_classes_and_files_are_read_as_prediction_reads_them(folder):
    root = folder("dog/1.png cat/old/2.PNG cat/3.png .ipynb_checkpoints/4.png cat/5.heic 6.png")
    task = image_folder.load(root, size=[4, 5])
    x, y = task.train.tensors
    assert (task.classes, y.tolist(), task.test, task.plain_images) == (("cat", "dog"), [0, 0, 1], None, True)
    assert task.ids.tolist() == ["cat/3.png", "cat/old/2.PNG", "dog/1.png"]
    assert torch.equal(x, torch.stack([read_image(root / name, (3, 4, 5)) for name in task.ids]))
    assert all(text in " ".join(task.notes) for text in ("cat/5.heic", "6.png", "4 pixels high"))


def test_a_test_folder_may_lack_a_class(folder):
    task = image_folder.load(folder("Train/a/1.png Train/b/1.png Train/c/1.png test/b/1.png test/c/1.png"))
    assert (task.classes, task.test.tensors[1].tolist()) == (("a", "b", "c"), [1, 2])
    assert task.test_ids.tolist() == ["test/b/1.png", "test/c/1.png"]


def test_a_validation_folder_is_used_once(folder):
    root = folder("train/a/1.png train/b/1.png val/a/2.png")
    assert image_folder.load(root).test_ids.tolist() == ["val/a/2.png"]
    assert len(image_folder.load(folder("test/b/3.png")).train) == 3
    task = image_folder.load(root, held_out=root / "val")
    assert (len(task.train), len(task.test), task.held_out_ids.tolist()) == (2, 1, ["a/2.png"])


def test_a_train_among_other_vehicles_is_a_class(folder):
    assert image_folder.load(folder("train/1.png car/1.png")).classes == ("car", "train")


def test_a_sample_keeps_the_file_names(folder):
    root = folder(" ".join(f"{'ab'[n % 4 == 0]}/{n}.png" for n in range(40)))
    task = image_folder.load(root, size=1, channels=1, max_gigabytes=12.5 * 4e-9)
    assert [name[0] for name in task.ids] == [task.classes[y] for y in task.train.tensors[1]]
    assert task.train.tensors[1].bincount().tolist() == [9, 3] and "Sampled 12 of the 40" in task.notes[-1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "no images"),
        ("1.png 2.png", "have no class"),
        ("train/cat.1.png test/1.png", "have no class"),
        ("train/a/1.png train/b/1.png test/1.png", "or set task.path to"),
        ("a/1.png a/2.png", "needs two"),
    ],
)
def test_a_folder_without_classes_is_refused(folder, names, message):
    with pytest.raises(InputError, match=message):
        image_folder.load(folder(names))


def test_half_a_jpeg_is_named(folder):
    root = folder("a/1.png b/1.png")
    Image.effect_noise((64, 64), 60).save(path := root / "b/half.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"b/half\.jpg"):
        image_folder.load(root)


def test_training_images_cannot_be_held_out(folder):
    root = folder("a/1.png b/1.png")
    with pytest.raises(InputError, match="contains the training images"):
        image_folder.load(root, held_out=root)
