"""jpeg_records.py TOOL WORKERS ROOT LIST OUT: shuffled 256x256 JPEG records, by another tool.

Each tool is used in the quickest way that we know. It runs in that tool's own environment.
"""

import multiprocessing
import os
import random
import sys
from importlib import import_module
from typing import Any

Task = tuple[str, int]


def shrink(path: str) -> bytes:
    import cv2

    cv2.setNumThreads(1)
    image: Any = cv2.imread(path)
    _, file = cv2.imencode(".jpg", cv2.resize(image, (256, 256)), [cv2.IMWRITE_JPEG_QUALITY, 95])
    return file.tobytes()


def sample(task: Task) -> dict[str, Any]:
    return {"jpg": shrink(task[0]), "cls": task[1]}


def webdataset(tasks: list[Task], workers: int, out: str) -> None:
    with multiprocessing.Pool(workers) as pool:
        samples = pool.imap(sample, tasks, chunksize=16)
        with import_module("webdataset").ShardWriter(f"{out}/%06d.tar", 1000, verbose=0) as shards:
            for number, each in enumerate(samples):
                shards.write({"__key__": f"{number:08d}", **each})


def datasets(tasks: list[Task], workers: int, out: str) -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{out}/cache"}
    hf = import_module("datasets")
    listed = hf.Dataset.from_dict({"path": [t[0] for t in tasks], "label": [t[1] for t in tasks]})
    listed.map(
        lambda paths: {"image": [{"bytes": shrink(path), "path": path} for path in paths]},
        input_columns="path",
        remove_columns="path",
        features=hf.Features(image=hf.Image(), label=hf.Value("int64")),
        batched=True,
        batch_size=100,
        num_proc=workers,
    ).to_parquet(f"{out}/train.parquet")


def tensorflow(tasks: list[Task], workers: int, out: str) -> None:
    tf = import_module("tensorflow")

    def convert(path: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (256, 256))
        return tf.io.encode_jpeg(tf.saturate_cast(image + 0.5, tf.uint8), quality=95), label

    listed = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*tasks, strict=True))))
    batches = listed.map(convert, num_parallel_calls=workers).batch(64).prefetch(2)
    with tf.io.TFRecordWriter(f"{out}/train-00000-of-00001") as shard:
        for files, labels in batches.as_numpy_iterator():
            for file, label in zip(files, labels, strict=True):
                record = tf.train.Example()
                record.features.feature["image/encoded"].bytes_list.value.append(file)
                record.features.feature["image/class/label"].int64_list.value.append(label)
                shard.write(record.SerializeToString())


def img2dataset(tasks: list[Task], workers: int, out: str) -> None:
    """It cannot squash, so it crops. It reads local files as file:// URLs."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or it would ask the network for news.
    with open(f"{out}/list.csv", "w") as file:
        file.writelines(["url,label\n", *(f"file://{path},{label}\n" for path, label in tasks)])
    import_module("img2dataset").download(
        f"{out}/list.csv",
        output_folder=f"{out}/shards",
        input_format="csv",
        output_format="webdataset",
        save_additional_columns=["label"],
        resize_mode="center_crop",
        downscale_interpolation="linear",
        upscale_interpolation="linear",
        processes_count=workers,
        thread_count=2,
        number_sample_per_shard=1000,
        extract_exif=False,
        compute_hash=None,
    )


def litdata(tasks: list[Task], workers: int, out: str) -> None:
    for name in ("CACHE", "DATA_CACHE"):
        os.environ[f"DATA_OPTIMIZER_{name}_FOLDER"] = f"{out}/{name}"
    import_module("litdata").optimize(
        sample, tasks, output_dir=f"{out}/chunks", chunk_bytes="64MB", num_workers=workers
    )


def main(tool: str, workers: str, root: str, list_file: str, out: str) -> None:
    with open(list_file) as file:
        tasks = [(root + name, int(label)) for name, label in map(str.split, file)]
    random.shuffle(tasks)
    os.mkdir(out)
    tools = webdataset, datasets, tensorflow, img2dataset, litdata
    {each.__name__: each for each in tools}[tool](tasks, int(workers), out)
    os.sync()


if __name__ == "__main__":
    main(*sys.argv[1:])
