import gzip

from neuroevo.tasks import mnist


def test_mnist_comes_as_floats_with_the_official_test_set(real_data, tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for packed in (real_data / "mnist").glob("*.gz"):
        (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    task = mnist.load(str(tmp_path), download=False)
    x, y = task.test.tensors
    assert (len(task.train), x.shape, x.min(), x.max()) == (60_000, (10_000, 1, 28, 28), 0, 1)
    assert [task.classes[label] for label in y[:5]] == list("72104")
