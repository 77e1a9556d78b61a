"""Time `score --probe` against fine-tuning, with both default backbones. Both runs audit, and start with no cache."""

from argparse import ArgumentParser
from functools import partial

from benchmarks.scoring_speed import load_training_sample, score_with_empty_cache
from benchmarks.tables import print_header, print_row
from benchmarks.timing import measure_seconds, print_hardware
from hf_coreset.images.backbone import choose_default_backbone


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2000)
    dataset = load_training_sample("cifar10n", parser.parse_args().rows)
    print_hardware()
    print_header("Backbone", "Rows", "Fine-tuning, s", "Linear probe, s", "Speedup")
    for name, size in (choose_default_backbone(row_count, on_cpu=True) for row_count in (1000, 1_000_000)):
        score_dataset = partial(score_with_empty_cache, feature_model=name, feature_size=size)
        score_dataset(dataset.take(40), epochs=3)  # Warm-up.
        fine_tuning_seconds = measure_seconds(partial(score_dataset, dataset, probe=False))
        probe_seconds = measure_seconds(partial(score_dataset, dataset, probe=True))
        cells = f"{fine_tuning_seconds:.1f}", f"{probe_seconds:.1f}", f"{fine_tuning_seconds / probe_seconds:.1f}x"
        print_row(f"{name}, {size} px", f"{len(dataset):,}", *cells)


if __name__ == "__main__":
    main()
