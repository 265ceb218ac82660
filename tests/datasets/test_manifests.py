import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.images.own import open_own
from helpers import make_images


def images_of(reference, **options):
    _, index = open_own(reference, options)
    return [
        (d.name, index.classes[y], Path(p).name) for d in index.domains for p, y in zip(d.paths, d.labels, strict=True)
    ]


def write_manifest(name="list.csv", **layout):
    frame = pd.DataFrame(make_images(".", **layout), columns=["path", "label", "domain"])
    frame.to_csv(name, index=False)
    return frame


@pytest.mark.parametrize("name", ["bare_names.csv", "images/no_extension.csv"])
def test_bare_names_lead_to_their_images(inputs, name):
    found = images_of(f"manifest:{inputs}/scans/{name}")
    assert len(found) == 36 and found == images_of(f"manifest:{inputs}/scans/full.csv")


def test_rows_with_gaps_are_left_out_and_counted(inputs, caplog):
    assert len(images_of(f"manifest:{inputs}/scans/gaps.csv")) == 34
    assert "left out 2 rows" in caplog.text and ": 2, 3" in caplog.text
    frame = write_manifest()
    frame.loc[0, "path"], frame.loc[1, "label"] = None, "n/a"
    frame.to_csv("list.csv", index=False)
    assert len(images_of("manifest:list.csv")) == 10
    assert "no path, or that of a hidden file: 2" in caplog.text and "no label or no domain: 3" in caplog.text


def test_where_bare_names_are_ambiguous_the_pattern_settles_it(inputs):
    shutil.copytree(inputs / "scans", "scans")
    shutil.copytree("scans/images", "scans/masks")
    shutil.copyfile("scans/images/s000.jpg", "scans/images/s000.png")
    for name, pattern in (("bare_names.csv", "images/{}"), ("images/no_extension.csv", "{}.jpg")):
        with pytest.raises(InputError, match=r'could mean .*, .*"pattern"'):
            open_own(f"manifest:scans/{name}")
        assert len(images_of(f"manifest:scans/{name}", pattern=pattern)) == 36


def test_one_missing_image_does_not_send_a_manifest_to_another_folder(inputs):
    shutil.copytree(inputs / "scans", "scans")
    shutil.copytree("scans", "backup")
    Path("scans/images/s000.jpg").unlink()
    with pytest.raises(InputError, match=r"line 2: the image .*scans/images/s000.jpg doesn't exist"):
        open_own("manifest:scans/full.csv")


@pytest.mark.parametrize("options", [{}, {"path": "image"}])
def test_images_inside_a_table_are_named(inputs, refused, options):
    message = refused(
        "check", "dataset", f"manifest:{inputs}/hub_images.parquet", "--dataset_options", json.dumps(options)
    )
    assert "the column 'image' holds the images themselves" in message


def test_a_manifest_comes_in_the_formats_of_a_table():
    frame = write_manifest()
    frame.to_parquet("list.parquet")
    frame.to_feather("list.feather")
    frame.to_csv("list.csv.gz")
    frame.to_stata("list.dta")
    for name in ("parquet", "feather", "csv.gz", "dta"):
        assert images_of(f"manifest:list.{name}") == images_of("manifest:list.csv")
    frame.to_csv("bare.csv", header=False, index=False)
    assert images_of("manifest:bare.csv", columns=list(frame)) == images_of("manifest:list.csv")


def test_names_that_differ_in_case_are_a_slip_or_a_class_as_in_a_table():
    write_manifest("vowels.csv", classes=["bit", "bIt"])
    assert open_own("manifest:vowels.csv")[1].classes == open_own("folder:.")[1].classes == ["bIt", "bit"]
    write_manifest(classes=["A", "a"])
    with pytest.raises(InputError, match=r"'A' and 'a' differ only .* option categorical"):
        open_own("manifest:list.csv")
    assert open_own("manifest:list.csv", {"categorical": "label"})[1].classes == ["A", "a"]


def test_a_label_that_is_a_measurement_is_refused_as_in_a_table():
    write_manifest().assign(label=[1.5 * number for number in range(12)]).to_csv("list.csv", index=False)
    with pytest.raises(InputError, match="looks like regression"):
        open_own("manifest:list.csv")
    assert len(open_own("manifest:list.csv", {"categorical": "label"})[1].classes) == 12


def test_numbered_domains_are_in_numeric_order_and_their_runs_have_new_ids():
    write_manifest(domains=["site1", "site10", "site2"])
    for reference in ("manifest:list.csv", "folder:."):
        info, index = open_own(reference)
        assert (info.domains, info.corrections) == (("site1", "site2", "site10"), ("numeric_order",))
        assert "site10" in index.domains[2].paths[0]
    assert open_own("manifest:list.csv", {"categorical": "domain"})[0].domains == ("site1", "site10", "site2")


def test_a_manifests_subjects(cli, refused):
    frame = write_manifest(domains="abc", count=10).assign(who=[f"p{n // 4}" for n in range(60)])
    frame.sample(frac=1, random_state=0).to_csv("list.csv", index=False)
    check = ["check", "dataset", "manifest:list.csv"]
    assert "'who' looks like a subject" in cli(*check).err
    ties = open_own("manifest:list.csv", {"subject": "who"})[1].ties
    assert pd.factorize(ties.bundles)[0].tolist() == [n // 4 for n in range(60)]
    frame.replace("p14", "p0").to_csv("list.csv", index=False)
    assert "(4 in a, 4 in c;" in refused(*check, "--dataset_options", '{"subject": "who"}')
