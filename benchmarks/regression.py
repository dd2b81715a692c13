"""The main job beside the same job from another checkout, given with --baseline."""

from benchmarks.harness import TOP, Bench


def run(bench: Bench) -> None:
    if bench.baseline is None:
        print("\nThe suite `regression` needs --baseline.")
        return
    images = bench.image_set()
    contenders = {
        name: bench.checkout(top, images, "--resize=256")
        for name, top in (("This checkout", TOP), ("The baseline", bench.baseline.resolve()))
    }
    ours, before = bench.race("The main job", contenders, [images.root]).values()
    bench.target("The main job, of the baseline's rate", ours / before, 0.97, "%")
