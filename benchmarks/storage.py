"""Slow storage, simulated by tools/slowdisk, and archives."""

from benchmarks.harness import Bench, slowdisk


def run(bench: Bench) -> None:
    images = bench.image_set()
    # The slow contenders get fewer of the same files. Their rate does not depend on how many.
    tenth, fifth = (bench.relisted(images, images.images // part) for part in (10, 5))
    tar = bench.tar(images)
    network, spinning = slowdisk("network", images.root), slowdisk("spinning", images.root)
    contenders = {
        "Fast disk: convert": bench.ours(images),
        "Fast disk: convert from a tar": bench.ours(images._replace(root=tar)),
        "Network (simulated): convert": bench.ours(images, prefix=network),
        "Network (simulated): Caffe": bench.caffe(tenth, network),
        "Spinning (simulated): convert": bench.ours(images, prefix=spinning),
        "Spinning (simulated): --read-order list": bench.ours(
            fifth, "--read-order=list", prefix=spinning
        ),
        "Spinning (simulated): Caffe": bench.caffe(tenth, spinning),
    }
    rates = bench.race("Storage, shuffled", contenders, [images.root, tar])
    fast, packed, far, far_caffe, spun, listed, spun_caffe = rates.values()
    bench.target("Network (simulated), beside Caffe", far / far_caffe, 20)
    bench.target("Network (simulated), of our rate on a fast disk", far / fast, 0.8, "%")
    bench.target("Spinning (simulated), beside Caffe", spun / spun_caffe, 8)
    bench.target("Spinning (simulated), beside --read-order list", spun / listed, 3)
    bench.target("A tar, of our rate from the unpacked tree", packed / fast, 0.9, "%")
