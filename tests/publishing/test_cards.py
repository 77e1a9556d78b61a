"""The content of the dataset card, including the source's licenses."""

import re
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch
from huggingface_hub import DatasetCard
from transformers import Trainer

from hf_coreset import CoresetCallback, CoresetError, prune, push, select
from hf_coreset.cli import main
from hf_coreset.publishing.licenses import build_license_metadata
from tests.support import factories
from tests.support.hub_factories import add_source_repo, make_repo_id
from tests.support.publishing import read_card, run_audit, run_card_snippet


def test_card_describes_source_and_method(hub, source_id, repo_id, quick):
    prune(source_id, keep=0.5, push_to_hub=repo_id, seed=7, **quick)
    text = read_card(hub, repo_id)
    assert DatasetCard(text).data.license == "cc-by-sa-4.0"
    for expected in (
        source_id,
        hub.repos[source_id].head,
        "@misc{toys",
        "strategy `auto`, seed 7",
        "tiny-resnet",
        "--seed 7",
        "| red | 20 |",
        "data-map.png",
    ):
        assert expected in text
    assert run_card_snippet(text)["dataset"].num_rows == {"train": 30, "test": 18}


def test_repeated_push_preserves_other_configs_and_owner_text(hub, run, repo_id):
    push(run, repo_id, include_scored=True)
    edited = (
        read_card(hub, repo_id)
        .replace("license: unknown", "license: mit\npretty_name: Mine")
        .replace("<!--", "Above.\n\n<!--", 1)
    )
    repo = hub.repos[repo_id]
    repo.add_commit(repo.files | {"README.md": f"{edited}\nBelow.\n".encode(), "notes.txt": b"mine"})
    select(run, keep=0.2)
    select(run, keep=0.1, name="tiny")
    push(run, repo_id, name="tiny")
    push(run, repo_id)
    assert [len(datasets.load_dataset(repo_id, name, split="train")) for name in (None, "tiny", "scored")] == [
        12,
        6,
        60,
    ]
    text = read_card(hub, repo_id)
    assert [
        text.count(fragment)
        for fragment in ("Above.", "Below.", "license: mit", "pretty_name: Mine", "## Config default")
    ] == [1] * 5
    assert repo.files["notes.txt"] == b"mine"


def test_card_shows_comparison_only_for_the_compared_coreset(hub, run, repo_id):
    assert main(["compare", str(run), "--seeds", "2"]) == 0
    push(run, repo_id)
    first_paragraph = read_card(hub, repo_id).partition("\n# ")[2].split("\n\n")[1]
    assert "30 of 60 rows (50%)" in first_paragraph
    assert "hf-coreset compare" in read_card(hub, repo_id)
    select(run, keep=0.7)
    push(run, repo_id)
    assert "30 of 60 rows" not in read_card(hub, repo_id)
    assert "Comparison with baselines" not in read_card(hub, repo_id)


def test_class_names_are_escaped(hub, repo_id, quick):
    run_audit(
        factories.make_dataset(names=["<img src=x>", "a|b\n# c", "[d](https://e.example)"]), quick, output_dir="run"
    )
    select("run", keep=0.5)
    push("run", repo_id)
    for cell in ("&lt;img src=x&gt;", r"a\|b # c", r"\[d\](https\://e.example)"):
        assert f"\n| {cell} | 20 |" in read_card(hub, repo_id)


def test_text_data_is_not_tagged_as_image_classification(hub, run, repo_id):
    texts = datasets.Dataset.from_dict({"input_ids": [[row, 1] for row in range(12)], "label": [0, 1, 2] * 4})
    callback = CoresetCallback(scores=["du"])
    Trainer(
        factories.make_bert(), factories.make_training_arguments(), train_dataset=texts, callbacks=[callback]
    ).train()
    callback.save("text-run", texts)
    select("text-run", keep=0.5)
    push("text-run", repo_id)
    assert DatasetCard(read_card(hub, repo_id)).data.task_categories is None
    assert "Other splits" not in read_card(hub, repo_id)
    push(run, repo_id, name="default")
    assert DatasetCard(read_card(hub, repo_id)).data.task_categories == ["image-classification"]


def test_card_counts_findings_before_relabelling(hub, repo_id, quick):
    images = factories.get_image_bytes(factories.make_dataset())
    run_audit(
        factories.replace_images(factories.make_dataset(), [images[0], images[0], *images[2:]]), quick, output_dir="run"
    )
    Path("decisions.csv").write_text("row,action,label\n1,relabel,red\n")
    select("run", keep=0.5, decisions="decisions.csv")
    push("run", repo_id)
    for line in ("| `conflict` | 2 |", "| `copy` | 0 |", "before the publisher's decisions:"):
        assert line in read_card(hub, repo_id)


@pytest.mark.parametrize(
    ("other_split", "options", "expected"),
    [
        (None, {}, "not checked without an evaluation split"),
        ("extra", {}, "not checked without an evaluation split"),
        ("extra", {"eval_split": "extra"}, "0"),
        ("test", {}, "0"),
    ],
)
def test_card_states_when_leak_check_was_skipped(other_split, options, expected, hub, repo_id, quick):
    other_splits = {other_split: factories.make_dataset(6, seed=1)} if other_split else {}
    run_audit(datasets.DatasetDict(train=factories.make_dataset(), **other_splits), quick, output_dir="run", **options)
    push("run", repo_id, scores_only=True)
    assert f"| `leak` | {expected} |" in read_card(hub, repo_id)


def test_card_states_scope_of_sampled_or_unlabelled_audit(hub, repo_id, quick):
    run_audit(factories.make_dataset(), quick, output_dir="sampled", max_rows=12)
    push("sampled", repo_id, scores_only=True)
    assert "Among a sample of 12 of the 60 rows" in read_card(hub, repo_id)
    assert "| `outlier` | not checked with fewer than 30 rows |" in read_card(hub, repo_id)
    run_audit(factories.make_dataset().remove_columns("label"), quick, output_dir="unlabelled")
    unlabelled_id = make_repo_id("me")
    push("unlabelled", unlabelled_id, scores_only=True)
    assert "| `wrong_label` | not checked without labels |" in read_card(hub, unlabelled_id)
    assert DatasetCard(read_card(hub, unlabelled_id)).data.task_categories is None


@pytest.mark.parametrize(
    ("source_license", "expected"),
    [
        ({"license": "MIT"}, ("mit", None, None)),
        ({"license": ["CC BY 4.0", "mit"]}, (["cc-by-4.0", "mit"], None, None)),
        (
            {"license": "Acme Terms (v2)", "license_link": "https://a.example/t"},
            ("other", "acme-terms-v2", "https://a.example/t"),
        ),
        ({"license": "other", "license_name": "ImageNet", "license_link": "terms.txt"}, ("other", "imagenet", None)),
        ({}, ("unknown", None, None)),
    ],
)
def test_licenses_are_converted_to_hub_identifiers(source_license, expected):
    assert tuple(build_license_metadata([source_license]).values()) == expected


def test_unlisted_license_is_quoted_verbatim_and_can_be_overridden(hub, repo_id, quick):
    run_audit(add_source_repo(hub, card=b"---\nlicense: Acme Terms\n---\n"), quick, output_dir="run")
    select("run", keep=0.5)
    push("run", repo_id)
    assert DatasetCard(read_card(hub, repo_id)).data.license == "other"
    assert "| Acme Terms |" in read_card(hub, repo_id)

    push("run", repo_id, license="CC BY 4.0")
    push("run", repo_id)  # The source's license does not replace the chosen one.
    card = DatasetCard(read_card(hub, repo_id))
    assert (card.data.license, card.data.get("license_name")) == ("cc-by-4.0", None)
    assert "| License | cc-by-4.0 |\n| Source's license | Acme Terms |" in card.text


@pytest.mark.parametrize("dry_run", [False, True])
def test_invalid_license_is_rejected_before_training(dry_run, hub, repo_id, quick, no_training):
    with pytest.raises(CoresetError, match=r"such as cc-by-4\.0.*found 'cc-by-4'"):
        prune(factories.make_dataset(), push_to_hub=repo_id, license="cc-by-4", dry_run=dry_run, **quick)
    assert repo_id not in hub.repos


def test_card_omits_unknown_values_lists_the_pushed_columns_and_trains_on_soft_labels(hub, run, repo_id):
    push(run, repo_id)
    text = DatasetCard(read_card(hub, repo_id)).text
    assert not re.search("unknown|None|Revision|License| and confidence", text)
    variables = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), variables)
    train = variables["dataset"]["train"]
    described_columns = re.findall(r"^\| (\w+) \|", text.partition("## Added columns")[2], re.MULTILINE)[1:]
    assert ["img", *described_columns] == [*train.column_names[:-1], "soft_label"]
    labels = torch.tensor(train["labels"][:])
    outputs = SimpleNamespace(logits=torch.arange(90.0).sin().view(30, 3))
    expected_loss = -(labels * outputs.logits.log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(variables["compute_soft_loss"](outputs, labels, labels.numel()), expected_loss)
