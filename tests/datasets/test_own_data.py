import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.images.decoding import decode
from domainbed_drm.datasets.images.own import open_own
from helpers import MLP, TINY, make_images, noise_image, outcome, run_folders, train

HEADER = "path,label,domain"


@pytest.fixture
def rows():
    return make_images("my photos", ["café", "zoo 2"], ["cat", "été"])


def listing(reference):
    _, index = open_own(reference)
    return index.classes, [(d.name, [Path(p).read_bytes() for p in d.paths], d.labels.tolist()) for d in index.domains]


def table(rows, header=HEADER, line="my photos/{0},{1},{2}", end="\n"):
    return end.join([header, *(line.format(*row) for row in reversed(rows))]) + end


def objects(rows):
    return [{"Domain": domain, "path": f"my photos/{path}", "label": label, "size": 1} for path, label, domain in rows]


MANIFESTS = {
    "plain.csv": lambda rows: table(rows).encode(),
    "bom and crlf.csv": lambda rows: table(rows, end="\r\n").encode("utf-8-sig"),
    "old mac.csv": lambda rows: table(rows, end="\r").encode(),
    "unicode text.txt": lambda rows: table(rows).replace(",", "\t").encode("utf-16"),
    "no bom.tsv": lambda rows: table(rows).replace(",", "\t").encode("utf-16-le"),
    "windows.csv": lambda rows: ("sep=;\n" + table(rows).replace(",", ";").replace("/", "\\")).encode("cp1252"),
    "spaces.csv": lambda rows: table(rows, "path , label, domain ", '"my photos/{0}", "{1}", {2}\xa0').encode(),
    "columns.csv": lambda rows: table(rows, ",DOMAIN,Note,Label,Path,", '1,{2},"a,\nb",{1},./my photos/{0},').encode(),
    "commas.csv": lambda rows: table(rows, "path;label;domain;size (w, h)", "my photos/{0};{1};{2};1,5").encode(),
    "title.csv": lambda rows: ('Photos; by "label, 2024\n\n' + table(rows, end="\n,,\n\n") + "# end\n").encode(),
    "twice.csv": lambda rows: (table(rows) + table(rows[:2])).encode(),
    "absolute.csv": lambda rows: table(rows, line=os.getcwd() + "/my photos/{0},{1},{2}").encode(),
    "decomposed.csv": lambda rows: unicodedata.normalize("NFD", table(rows)).encode(),
    "list.json": lambda rows: json.dumps(objects(rows), indent=2).encode("utf-16"),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "images": objects(rows)}).encode(),
    "lines.jsonl": lambda rows: "\r\n\r\n".join(map(json.dumps, objects(rows))).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_as_people_save_it_lists_its_folder(rows, name):
    Path(name).write_bytes(MANIFESTS[name](rows))
    assert listing(f"manifest:{name}") == listing("folder:my photos")
    info, _ = open_own(f"manifest:{name}")
    assert (info.name, info.digest) == (Path(name).stem, open_own("folder:my photos/")[0].digest)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("file,label,domain\n", "the column 'path' is missing; found file, label, domain. Name them"),
        ("path,label,label,domain\n", "'label' is given twice"),
        (f"{HEADER}\n", "no domain"),
        (f"{HEADER}\n\nnowhere.png,cat,a", "line 3: the image .*nowhere.png doesn't exist"),
        (f'{HEADER}\nx.png,"cat\nbig",a', "line 2 has a line break inside its label"),
        (f"{HEADER}\nx.png,cat,big,a", "line 2 has more cells"),
        (f'{HEADER}\nx.png,cat,"a\ny.png,dog,b', "quotation mark"),
        (f"{HEADER}\nx.png,cat,a\ny.png,dog,a", "only one domain"),
        (f"{HEADER}\nx.png,cat,a\ny.png,Cat,b", "'Cat' and 'cat' differ only in letter case"),
        ('[{"path": "x.png", "label": "cat"}]', "the column 'domain' is missing"),
        ('{"path": "x.png", "label": 1, "domain": "a"}\n{"path": ', "line 2"),
    ],
)
def test_faulty_manifests(text, cause):
    for name in ("x.png", "y.png"):
        noise_image(0).save(name)
    file = "list.txt" if text[:1] not in ("[", "{") else "list.json"
    Path(file).write_text(text)
    with pytest.raises(InputError, match=cause) as raised:
        open_own(f"manifest:{file}")
    assert file in str(raised.value)


def test_a_folder_as_people_keep_it_lists_as_a_clean_one(rows):
    messy = Path(shutil.copytree("my photos", "messy"))
    for level in ("", "café", "café/cat"):
        for name in ("__MACOSX", "@eaDir", ".ipynb_checkpoints", ".git"):
            make_images(messy / level / name)
        for name in (".DS_Store", "._0.png", "Thumbs.db", "desktop.ini", "notes.txt"):
            (messy / level / name).write_text("junk")
    (messy / "café/cat/1.png").rename(messy / "café/cat/1.PNG")
    (messy / "café/cat/loop").symlink_to("..")
    (messy / "café/to do").mkdir()
    (messy / "café/été").rename(messy / "café" / unicodedata.normalize("NFD", "été"))
    (messy / "zoo 2").rename("elsewhere")
    (messy / "zoo 2").symlink_to("../elsewhere")
    assert listing("folder:messy") == listing("folder:my photos")


def test_a_class_that_a_domain_lacks_shifts_no_label(caplog):
    make_images("data", classes="xyz", count=1)
    shutil.rmtree("data/a/x")
    assert [labels for _, _, labels in listing("folder:data")[1]] == [[1, 2], [0, 1, 2]]
    assert "'a'" in caplog.text and "class x" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: Path("data/c/cat").mkdir(parents=True), "data/c is empty"),
        (lambda: shutil.rmtree("data/b"), "only one domain"),
        (lambda: Path("data/b/cat").rename("data/b/Cat"), "differ only in letter case"),
        (lambda: Path("data/b/cat/1.png").write_text("<html>"), "data/b/cat/1.png"),
        (lambda: Path("data/b/cat/9.png").symlink_to("gone"), "data/b/cat/9.png"),
        (lambda: Path("data/c").symlink_to("unmounted"), "data/c is a link"),
        (lambda: Image.new("1", (9000, 9000)).save("data/b/cat/1.png"), "1.png is larger than the limit"),
        (lambda: shutil.rmtree("data/b/cat"), "too small to split with --holdout_fraction 0.2: 'b' (3 samples)"),
    ],
)
def test_folder_mistakes_surface_before_training(refused, spoil, cause):
    make_images("data")
    spoil()
    assert cause in refused("train", "--dataset", "folder:data", "--hparams", MLP, "--output_dir", "out")
    assert cause in refused("sweep", "launch", *TINY[2:], "--datasets", "folder:data")
    assert not Path("out").exists()


def test_every_kind_of_image_gives_the_pixels_that_a_viewer_shows():
    colour = noise_image(0)
    grey, palette = colour.convert("L"), colour.quantize(16)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    upright = Image.Exif()
    upright[0x0112] = 6
    cases = [
        ("grey.png", grey, {}, grey),
        ("palette.gif", palette, {}, palette),
        ("alpha.png", colour.convert("RGBA"), {}, colour),
        ("clear.png", Image.new("RGBA", (4, 4)), {}, Image.new("RGB", (4, 4), "white")),
        ("cmyk.tiff", colour.convert("CMYK"), {}, colour),
        ("deep.png", deep, {}, grey),
        ("deep.tiff", deep, {}, grey),
        ("misnamed.jpg", colour, {"format": "PNG"}, colour),
        ("sideways.png", colour.rotate(90, expand=True), {"exif": upright}, colour),
    ]
    for name, image, options, expected in cases:
        image.save(name, **options)
        assert decode(name, as_viewed=True).tobytes() == expected.convert("RGB").tobytes(), name
    noise_image(0, (64, 64)).save("whole.jpg")
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-300])
    assert decode("cut.jpg", True).tobytes()[:3000] == decode("whole.jpg", True).tobytes()[:3000]


def test_a_manifest_gives_its_folders_results(rows):
    Path("list.csv").write_text(table(rows))
    hparams = {"backbone": "mlp", "batch_size": 2, "image_size": 28}
    for name, reference in (("a", "folder:my photos"), ("b", "manifest:list.csv")):
        train(name, dataset=reference, hparams=hparams, steps=2)
    assert outcome("a") == outcome("b")


def test_from_launch_to_table_and_by_name_not_by_path(cli, refused, rows):
    flags = ["sweep", "launch", *TINY[2:], "--algorithms", "ERM", "--workers", 1, "--no_single_test_envs"]
    flags += ["--hparams", '{"backbone": "mlp", "batch_size": 2, "image_size": 28}', "--datasets"]
    result = cli(*flags, "folder:my photos")
    assert "Dataset: my photos" in result.out and "café" in result.out

    shutil.copytree("my photos", "moved/my photos")
    assert "2 jobs in out: 2 done" in cli(*flags, "folder:moved/my photos/").err
    make_images("moved/my photos", ["café"], ["cat"], count=4)
    assert "different dataset named 'my photos'" in refused(*flags, "folder:moved/my photos")
    assert "two different datasets" in refused(*flags, "folder:moved/my photos", "folder:my photos")
    assert len(run_folders()) == 2
