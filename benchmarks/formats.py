"""Photos to JPEG records in today's formats, beside the scripts and tools that people use."""

from benchmarks.harness import AS_CAFFE, PEERS, Bench, Command, Contender, peak_memory, peer
from benchmarks.local_ray import loopback_only
from convert.system import resources

_RIVALS = {
    "OpenCV in a pool, with webdataset": ("frameworks", "webdataset"),
    "datasets": ("frameworks", "datasets"),
    "tf.data": ("frameworks", "tensorflow"),
    "img2dataset": ("img2dataset", "img2dataset"),
    "LitData": ("litdata", "litdata"),
}
_FORMATS = {"webdataset": 500, "parquet": 800, "tfrecord": 500}  # With the most memory, in MB.


def run(bench: Bench) -> None:
    with loopback_only() as (offline, _):  # Some of the rivals would ask the network for news.
        _race(bench, offline)


def _race(bench: Bench, offline: Command) -> None:
    images, cores = bench.image_set(), str(resources.usable_cores())
    contenders = {
        f"convert --to {to}": bench.ours(images, f"--to={to}", "--encode-type=jpg", *AS_CAFFE)
        for to in _FORMATS
    }
    for title, (environment, tool) in _RIVALS.items():
        script = *offline, peer(environment) / "python", "-P", PEERS / "jpeg_records.py"
        command = (*script, tool, cores, *images.paths, bench.out)
        contenders[title] = Contender(command, images.images)
    title = f"{images.images:,} photos to shuffled 256x256 JPEG records at quality 95"
    *rates, img2dataset, litdata = bench.race(title, contenders, [images.root]).values()
    for (to, most), ours, script_rate in zip(_FORMATS.items(), rates[:3], rates[3:], strict=True):
        bench.target(f"{to}, beside the script for it", ours / script_rate, 1.7)
        bench.target(f"{to}, beside img2dataset", ours / img2dataset, 2.8)
        bench.target(f"{to}, beside LitData", ours / litdata, 2)
        memory = peak_memory(contenders[f"convert --to {to}"].command)
        bench.target(f"{to}: peak memory", memory, most, " MB", at_most=True)
        bench.clear()
