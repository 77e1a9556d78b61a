"""Write scikit-learn's handwritten digits to data/digits, with injected duplicates, leaks and label errors."""

from pathlib import Path

import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, Features, Image, Value
from sklearn.datasets import load_digits

TEST_ROW_COUNT = 700
DUPLICATE_COUNT = 300
LEAK_COUNT = 30
LABEL_ERROR_COUNT = 100


def main():
    digits = load_digits()
    rng = np.random.default_rng(0)
    pixels = (digits.images * 255 / 16).round().astype(np.uint8)
    test_indices, train_indices = np.split(rng.permutation(len(pixels)), [TEST_ROW_COUNT])
    mislabelled_indices, correct_indices = np.split(train_indices, [LABEL_ERROR_COUNT])
    labels = digits.target.copy()
    labels[mislabelled_indices] = (labels[mislabelled_indices] + rng.integers(1, 10, LABEL_ERROR_COUNT)) % 10
    # The inner keys are the values of `audit_flag` that the audit should assign.
    indices_by_split = {
        "train": {
            None: correct_indices,
            "wrong_label": mislabelled_indices,
            "copy": rng.choice(correct_indices[:60], DUPLICATE_COUNT),
            "leak": test_indices[:LEAK_COUNT],
        },
        "test": {None: test_indices},
    }
    features = Features(image=Image(), label=ClassLabel(num_classes=10), planted=Value("string"))
    for split, indices_by_flag in indices_by_split.items():
        records = [
            {"image": PIL.Image.fromarray(pixels[index]), "label": int(labels[index]), "planted": flag}
            for flag, indices in indices_by_flag.items()
            for index in indices
        ]
        dataset = Dataset.from_list(records, features).shuffle(0).flatten_indices()
        dataset.to_parquet(Path("data", "digits", f"{split}.parquet"))
    print(
        f"Injected {DUPLICATE_COUNT} duplicates, {LEAK_COUNT} test images and {LABEL_ERROR_COUNT} label errors "
        "into the training split. The column `planted` marks them."
    )


if __name__ == "__main__":
    main()
