"""Folders and lists as other projects lay them out."""

import json
import shutil
from pathlib import Path

import pytest

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.images.own import open_own
from helpers import make_images


def content(reference, **options):
    _, index = open_own(reference, options)
    return {
        (files.name, index.classes[label], Path(path).read_bytes())
        for files in index.domains
        for path, label in zip(files.paths, files.labels, strict=True)
    }, sum(len(files.paths) for files in index.domains)


@pytest.mark.parametrize(
    ("kind", "place", "said"),
    [
        ("folder", "split_above_domain", "{test, train}/DOMAIN/CLASS/IMAGE. The folders in braces were pooled"),
        ("folder", "images_level", "DOMAIN/images/CLASS/IMAGE"),
        ("folder", "list_folder_beside_domains", "list_folder_beside_domains/image_list\n"),
        ("folder", "splits_inside_domain/train_val", "pooled"),
        ("folder", "splits_inside_domain/with_full", "252 images that they repeat count once"),
        ("manifest", "image_list_txt", "4 lists"),
        ("manifest", "image_list_txt/splits", "336 repeated lines count once"),
        ("manifest", "list_folder_beside_domains", "4 lists"),
    ],
)
def test_each_real_layout_gives_the_sample(cli, cases, shared, kind, place, said):
    assert content(f"{kind}:{cases / place}") == content(f"folder:{shared}/data/pacs_sample")
    result = cli("check", "dataset", f"{kind}:{cases / place}")
    assert "4 domains, 7 classes, 336 images" in result.out and said in result.out + result.err


def test_one_list_says_how_to_give_all(refused, cases):
    message = refused("check", "dataset", f"manifest:{cases}/image_list_txt/photo.txt")
    assert "is one domain" in message and message.endswith(f"manifest:{cases}/image_list_txt")


def test_a_manifests_columns_can_be_named(cli, refused, cases):
    check = ["check", "dataset", f"manifest:{cases}/metadata_columns/metadata.csv"]
    assert "found img_id, img_filename, y" in (message := refused(*check)) and "--dataset_options '{" in message
    names = {"path": "img_filename", "label": "Y", "domain": "place", "split": "split"}
    assert "4 domains, 7 classes, 336 images" in cli(*check, "--dataset_options", json.dumps(names)).out
    assert "Did you mean label" in refused(*check, "--dataset_options", '{"lable": "y"}')
    assert "PACS takes no --dataset_options" in refused("check", "dataset", "PACS", "--dataset_options", '{"a": 1}')


def test_a_data_dir_at_the_wrong_depth_gets_no_advice_to_download(refused, cases, shared):
    right = cases / "data_dir_too_deep"
    for command in (["check", "dataset", "PACS"], ["train", "--dataset", "PACS"]):
        assert refused(*command, "--data_dir", right / "PACS").endswith(f"pass --data_dir {right}")
    for wrong in (shared / "data/MNIST", shared / "data/MNIST/raw", shared):
        assert refused("train", "--dataset", "ColoredMNIST", "--data_dir", wrong).endswith(f"--data_dir {shared}/data")


def arrange(pattern, splits=("train", "test")):
    """The images of `clean` in `laid out`. Files in different splits may have the same name."""
    for path, label, domain in make_images("clean", "abc", count=4):
        number = int(Path(path).stem)
        folder = Path("laid out", pattern.format(domain=domain, label=label, split=splits[number % 2]))
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path("clean", path), folder / f"{number // 2 if 'split' in pattern else number}.png")


@pytest.mark.parametrize("splits", [("Training", "VALID"), ("train_set", "test-data"), ("id_val", "dev2")])
@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{domain}/{label}",
        "v1/raw/{split}/images/{domain}/{label}",
        "kfold/{domain}/JPEG/{split}/{label}",
        "{domain}/{split}/imgs/{label}",
        "{domain}/{label}/{split}",
        "data/{domain}/{label}/rgb",
    ],
)
def test_other_names_and_deeper_nesting(pattern, splits, caplog):
    arrange(pattern, splits)
    assert content("folder:laid out") == content("folder:clean") and not caplog.text


def test_names_that_only_look_like_splits_or_wrappers_stay():
    make_images("two", domains=("train", "test"), classes=("bus", "train"))
    make_images("two/test", domains=["bus"], classes=("old", "new"))
    assert {(domain, label) for domain, label, _ in content("folder:two")[0]} == {
        (domain, label) for domain in ("train", "test") for label in ("bus", "train")
    }
    make_images("few", domains="a")
    make_images("few/b", domains=["cat"], classes=("young", "old"))
    assert open_own("folder:few")[1].classes == ["cat", "dog"]


def test_an_unclear_layout_is_settled_by_naming_its_levels(caplog):
    arrange("{domain}/{split}/{label}", ("seen", "unseen"))
    assert open_own("folder:laid out")[1].classes == ["seen", "unseen"] and '"layout"' in caplog.text
    assert content("folder:laid out", layout="domain/*/class") == content("folder:clean")
    shutil.copytree("laid out/a/seen", "laid out/a/train")
    shutil.copytree("laid out/a/unseen", "laid out/a/val")
    with pytest.raises(InputError, match=r"has the splits train, val beside seen, unseen.*layout"):
        open_own("folder:laid out")
    assert content("folder:laid out", layout="DOMAIN/*/CLASS/") == content("folder:clean")
    with pytest.raises(InputError, match="needs domain and then class"):
        open_own("folder:laid out", {"layout": "class/domain"})


def test_a_split_without_domains_is_refused():
    make_images("data/train")
    make_images("data", domains=["test"])
    with pytest.raises(InputError, match="data/test lacks a level"):
        open_own("folder:data")


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"train.txt": "a/cat/0.png 0"}, "gives no domain"),
        ({"a_train.txt": "a/cat/0.png 0", "a_val.txt": "a/cat/0.png 1"}, "an earlier line gave it 0"),
        ({"a.txt": "a/cat/0.png 0\na/dog/0.png"}, "line 2 of .*a.txt isn't"),
        ({"a.txt": "a/cat/9.png 0"}, "9.png doesn't exist"),
        ({"a.txt": "a/cat/0.png 0\na/dog/0.png 1", "b.txt": "b/cat/0.png 1\nb/dog/0.png 0"}, "disagree on the label"),
        ({"README.txt": "Hello"}, "has no .txt file with lines"),
    ],
)
def test_faulty_lists(lists, cause):
    make_images("data")
    for name, text in lists.items():
        Path("data", name).write_text(text)
    with pytest.raises(InputError, match=cause):
        open_own("manifest:data")


def test_lists_as_people_save_them():
    rows = make_images("data/images", domains=("real world", "b"))
    for domain in ("real world", "b"):
        lines = [f"{path}\t{int(label == 'cat')}".replace("/", "\\") for path, label, own in rows if own == domain]
        Path("data/lists").mkdir(exist_ok=True)
        Path(f"data/lists/TRAIN_{domain}.TXT").write_bytes("\r\n".join(["# path label", *lines, ""]).encode("utf-16"))
    assert content("manifest:data/lists") == content("folder:data/images")
    shutil.copytree("data/images/b", "data/images/full")
    Path("data/lists/b_unlabeled.txt").write_text("full/cat/0.png 1\nfull/dog/0.png 0")
    assert content("manifest:data/lists")[1] == 12


def test_numbered_devices_are_domains_and_doubtful_classes_bring_a_warning(caplog):
    for device in ("dev1", "dev2"):
        make_images(f"devices/{device}", domains=("cat", "dog"), classes=("day", "night"))
        make_images(f"masked/{device}/images", domains=".")
        make_images(f"masked/{device}", domains=".", classes=["masks"])
    info, index = open_own("folder:devices")
    assert (info.domains, index.classes) == (("dev1", "dev2"), ["cat", "dog"])
    open_own("folder:masked")
    assert "the classes images hold nothing but the folders cat, dog" in caplog.text
