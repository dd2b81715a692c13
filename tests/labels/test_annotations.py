import contextlib
import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from listing import annotations_of, cells_of, labels_of, numbers_of, read, refusal, resolved, rows

from convert import Job
from convert.errors import ConvertError
from convert.run.source import load

# Label, left, top, width and height.
TRUTH = {
    "a.jpg": [("dog", 10, 20, 30, 40), ("bär", 1.5, 2, 5, 6)],
    "empty.jpg": [],
    "b c.png": [("dog", 0, 0, 8, 9)],
}


def coco(truth=TRUTH):
    kinds = {"dog": 18, "bär": 90}
    return {
        "images": [
            {"id": 7 * n, "file_name": name, "width": 64, "height": 80}
            for n, name in enumerate(truth)
        ],
        "categories": [{"id": number, "name": name} for name, number in kinds.items()],
        "annotations": [
            {"image_id": 7 * n, "category_id": kinds[label], "bbox": edges, "segmentation": [[1]]}
            for n, boxes in reversed(list(enumerate(truth.values())))
            for label, *edges in boxes
        ],
    }


def create_ml(truth=TRUTH):
    def box(label, x, y, w, h):
        centred = {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}
        return {"label": label, "coordinates": centred}

    return [{"image": n, "annotations": [box(*b) for b in boxes]} for n, boxes in truth.items()]


def voc(name, boxes):
    def corners(x, y, w, h):
        edges = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax> {y + h} </ymax>"
        return f"<bndbox>{edges}</bndbox>"

    part = f"<part><name>head</name>{corners(1, 1, 2, 2)}</part>"
    objects = "".join(
        f"<object>{part}<name>{b[0]}</name>{corners(*b[1:])}</object>\n" for b in boxes
    )
    size = "<size><width>64</width><height>80</height></size>"
    return f"<annotation>\n<filename>{name}</filename>{size}\n{objects}</annotation>\n"


def table(header, row, empty, truth=TRUTH):
    lines = [header] if header else []
    for name, boxes in truth.items():
        lines += [row(name, *box) for box in boxes] or [empty.format(name)]
    return "\n".join(lines)


def tensorflow(truth=TRUTH):
    return table(
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        lambda n, c, x, y, w, h: f"{n},64,80,{c},{x},{y},{x + w},{y + h}",
        "{},64,80,,,,,",
        truth,
    )


def all_voc(truth=TRUTH):
    return f"<annotations>{''.join(voc(*pair) for pair in truth.items())}</annotations>"


FORMS = {
    "coco": json.dumps(coco()),
    "coco in utf-16": json.dumps(coco(), indent=1, ensure_ascii=False).encode("utf-16"),
    "coco on a long line": json.dumps({"info": "x" * 100_000, **coco()}).encode("utf-8-sig"),
    "create ml": json.dumps(create_ml(), indent=2),
    "create ml's app": json.dumps(create_ml())
    .replace('"image"', '"imagefilename"')
    .replace('"annotations"', '"annotation"'),
    "voc": all_voc(),
    "voc in latin-1": f'\n<?xml version="1.0" encoding="latin-1"?>{all_voc()}'.encode("latin-1"),
    "voc in utf-16": f'<?xml version="1.0" encoding="UTF-16"?>{all_voc()}'.encode("utf-16"),
    "tensorflow": tensorflow(),
    "decimal commas": re.sub(r"\.(?=5)", ",", "Boxes\n\n" + tensorflow().replace(",", ";")),
    "turi's example": table(
        "image,id,name,xMin,xMax,yMin,yMax",
        lambda n, c, x, y, w, h: f'"{n}",0,"{c}",{x + w},{x},{y},{y + h}',
        "{}",
    ),
    "makesense": table(
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        lambda n, c, x, y, w, h: f"{c},{x},{y},{w},{h},{n},64,80",
        ",,,,,{},64,80",
    ),
    "centres": table(
        "path\tlabel\tcx\tcy\tw\th",
        lambda n, c, x, y, w, h: f"{n}\t{c}\t{x + w / 2}\t{y + h / 2}\t{w}\t{h}",
        "{}",
    ),
    "retinanet": table("", lambda n, c, x, y, w, h: f"{n},{x},{y},{x + w},{y + h},{c}", "{},,,,,"),
}


def boxes(entries):
    return {row.name.decode(): [rect[:5] for rect in row.values[0].rects] for row in rows(entries)}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_boxes(form):
    entries = read(FORMS[form], TRUTH)
    assert list(boxes(entries).items()) == list(TRUTH.items())
    assert entries.classes == ("bär", "dog")
    assert labels_of(entries) == [0, -1, 1]
    framed = form.startswith(("coco", "voc", "tensorflow", "decimal", "makesense"))
    assert {each.frame for each in annotations_of(entries)} == {(64, 80) if framed else None}


@pytest.mark.parametrize("form", ["coco", "create ml", "voc", "tensorflow"])
def test_boxes_are_for_sframes_and_follow_classes(form):
    with pytest.raises(ConvertError, match=r"no place for boxes. Use --to .*sframe"):
        resolved(read(FORMS[form]))
    entries = read(FORMS[form], classes=["dog", "ant", "bär"])
    assert (boxes(entries), entries.label.labels.tolist()) == (TRUTH, [0, 2, 0])
    assert "'bär' is not in classes.txt" in refusal(FORMS[form], classes=["dog"])


SIDE = st.integers(8, 4000).map(lambda quarters: quarters / 4)
BOX = st.tuples(st.sampled_from(["dog", "bär"]), SIDE, SIDE, SIDE, SIDE)


@given(st.lists(st.lists(BOX, max_size=3), min_size=1, max_size=4))
def test_any_boxes_read_back(listed):
    truth = {f"{n}.jpg": own for n, own in enumerate(listed)}
    documents = json.dumps(coco(truth)), json.dumps(create_ml(truth))
    for saved in (*documents, all_voc(truth), tensorflow(truth)):
        assert boxes(read(saved)) == truth


def test_a_crowd_region_is_marked():
    document = coco()
    document["annotations"][0]["iscrowd"] = 1
    found = {row.name: row.values[0].rects for row in rows(read(json.dumps(document)))}
    assert [dict(rect.more)["iscrowd"] for rect in found[b"b c.png"]] == [1]
    assert {dict(rect.more)["iscrowd"] for rect in found[b"a.jpg"]} == {0}


def changed(part, index, **values):
    document = coco()
    document[part][index].update(values)
    return json.dumps(document)


BOMB = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
WRONG = {
    r"L:3: this is not valid JSON": '{\n"images": [\n{"id" 1}]}',
    r"L: this JSON is nested too deeply": '{"images":' + "[" * 200_000,
    r"L: this is neither COCO": '{"shapes": []}',
    r"L: the list names no images": "[]",
    r"L: image 2: another image has the id 0": changed("images", 1, id=0),
    r'L: image 3: "file_name" is missing': changed("images", 2, file_name=None),
    r'L: item 1: "coordinates" is missing': '[{"image": "a.jpg", "annotations": [{"label": "x"}]}]',
    r"L:2: .* must be UTF-8, or declare": voc("bär.jpg", []).encode("cp1252"),
    r"L: its encoding cannot be read": '<?xml version="1.0" encoding="gbk"?><annotation/>',
    r"L:2: this is not valid XML: mismatched tag": "<annotation>\n<a></b>",
    r"L:3: the box has no label": voc("a.jpg", [("", 1, 2, 3, 4)]),
    r"L:4: a.jpg has two <annotation>s": f"<all>{voc('a.jpg', []) * 2}</all>",
    r"L: this is not Pascal VOC": '<?xml version="1.0"?><svg/>',
    r"L:1: this declares an entity": f'<!DOCTYPE a [<!ENTITY e0 "x">{BOMB}]><a>&e12;</a>',
    r"L:1: the columns x, y, w, h seem to give a box": "image,label,x,y,w,h\na.jpg,dog,1,2,3,4\n",
    r"L:1: the boxes need a column of labels": "image,x1,y1,x2,y2\na.jpg,1,2,3,4\n",
    r"L:2: column 5 is missing": "image,label,x1,y1,x2,y2\na.jpg,dog,1,2,,4\n",
    r"L: .*fractions of the image": "image,label,x1,y1,x2,y2\na.jpg,dog,.1,.2,.5,1\n",
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_annotations_are_refused_with_their_place(message):
    assert re.match(message, refusal(WRONG[message]))


ONE_BAD = {
    r"L: annotation 1: no category has the id 5": changed("annotations", 0, category_id=5),
    r'L: annotation 3: "bbox" is not four': changed("annotations", 2, bbox=[1, 2]),
    r"L: annotation 1: .*'nan', not a number": changed("annotations", 0, bbox=[1, 2, 3, "nan"]),
    r"L:4: <xmin> is 'x', not a number": all_voc().replace("1.5", "x"),
    r'L: annotation 2: "bbox" is not four': changed("annotations", 1, bbox=[]),
    r"L:3: column 5 is missing": tensorflow().replace("1.5", ""),
    r"L: item 1: the box has no label": json.dumps(create_ml()).replace('"dog"', "null", 1),
}


@pytest.mark.parametrize("message", ONE_BAD)
def test_one_bad_box_costs_its_image(message):
    entries = read(ONE_BAD[message])
    ((name, fault),) = [(row.name.decode(), row.fault) for row in rows(entries) if row.fault]
    assert re.search(message, fault)
    found = boxes(entries)
    assert [other for other in TRUTH if sorted(found[other]) != sorted(TRUTH[other])] == [name]


def test_a_box_of_no_image_costs_nothing_else(caplog):
    assert not read(changed("annotations", 1, image_id=5)).faults
    assert 'annotation 2: no image has its "image_id"' in caplog.text


def test_edges_may_be_labels_to_regress():
    entries = read("image,x1,y1,x2,y2\na.jpg,1,2,3,4\n", multi_label=True)
    assert numbers_of(entries) == [[1, 2, 3, 4]]


def test_a_table_of_boxes_has_one_meaning_until_a_flag_asks_for_its_labels():
    saved, columns = "image,kind,x1,y1,x2,y2\na.jpg,dog,1,2,3,4\n", {"--label-column": ("kind",)}
    entries = read(saved, columns=columns)
    assert boxes(entries) == {"a.jpg": [("dog", 1, 2, 2, 2)]}
    with pytest.raises(ConvertError, match="no place for boxes"):
        resolved(entries, to="lmdb")
    alone = resolved(read(saved, columns=columns, box_format="none"), to="lmdb").entries
    assert (alone.classes, labels_of(alone)) == (("dog",), [0])


def test_only_create_mls_own_json_has_boxes_by_a_title_alone():
    empty = [{"image": f"{n}.jpg", "annotations": []} for n in range(1001)]
    late = json.dumps(empty + create_ml())
    assert boxes(read(late))["a.jpg"] == TRUTH["a.jpg"]
    assert "several columns hold boxes" in refusal(late.replace("annotations", "annotation", 1))
    assert labels_of(read("image,label,annotations\na.jpg,7,[]\n")) == [7]


def test_only_a_table_can_be_read_without_its_boxes():
    assert "--box-format none needs a table" in refusal(FORMS["coco"], box_format="none")


def test_voc_as_it_is_downloaded(tmp_path):
    for folder in ("Annotations", "JPEGImages"):
        (tmp_path / "VOC2012" / folder).mkdir(parents=True)
    for name, own in TRUTH.items():
        (tmp_path / f"VOC2012/Annotations/{name[:-4]}.xml").write_bytes(voc(name, own).encode())
    inside = shutil.make_archive(tmp_path / "voc", "tar", tmp_path, "VOC2012") + "/VOC2012"
    job = Job(f"{inside}/JPEGImages", f"{inside}/Annotations", "out", to="sframe")
    assert boxes(load(job)[0]) == TRUTH


def test_a_folder_of_voc_files(tmp_path):
    images, notes = tmp_path / "images", tmp_path / "notes"
    for name in (images / "a.jpg", images / "new.png", images / "n1/c.JPEG", notes / "n1/._c.xml"):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.touch()
    (notes / "1.xml").write_text(voc("C:\\photos\\a.jpg", TRUTH["a.jpg"]))
    (notes / "new.XML").write_text(voc("before renaming.png", []))
    (notes / "n1/c.xml").write_text(voc("c", TRUTH["b c.png"]))
    job = Job(images, notes, "out", to="sframe")
    found = {"a.jpg": TRUTH["a.jpg"], "n1/c.JPEG": TRUTH["b c.png"], "new.png": []}
    assert boxes(load(job)[0]) == found
    with pytest.raises(ConvertError, match=r"Use --to .*sframe"):
        resolved(load(Job(images, notes, "out"))[0])
    (notes / "z.xml").write_text("<annotation>\n")
    with pytest.raises(ConvertError, match=r"notes/z\.xml:2: this is not valid XML"):
        load(job)


TURNED = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
RO_LABEL_IMG = "<cx>16</cx><cy>12</cy><w>20</w><h>4</h><angle>1.5707963267948966</angle>"
FLAT = {"a.jpg": [("dog", 6, 10, 20, 4)]}


@pytest.mark.parametrize(
    "saved",
    [
        json.dumps(coco(FLAT)).replace('"bbox"', '"attributes": {"rotation": 90.0}, "bbox"'),
        all_voc(FLAT).replace("</object>", TURNED + "</object>"),
        "<annotation><filename>a.jpg</filename><object><name>dog</name>"
        f"<robndbox>{RO_LABEL_IMG}</robndbox></object></annotation>",
    ],
)
def test_a_rotated_box_becomes_the_upright_one_around_it(saved, caplog):
    assert boxes(read(saved)) == {"a.jpg": [("dog", 14, 2, 4, 20)]}
    assert "each rotated box (1 in all)" in caplog.text


def test_a_stale_voc_filename_is_named_with_advice_that_mends_it(tmp_path):
    for stem, other in ("12", "21"):
        (tmp_path / f"{stem}.jpg").touch()
        (tmp_path / f"{stem}.xml").write_text(voc(f"{other}.jpg", [(f"of {stem}", 1, 1, 2, 2)]))
    job = Job(tmp_path, tmp_path, "out", to="sframe")
    with pytest.raises(ConvertError, match=r"1\.xml:1: .* 2\.jpg, but .* remove <filename>"):
        load(job)
    for path in tmp_path.glob("*.xml"):
        path.write_text(re.sub("<filename>.*</filename>", "", path.read_text()))
    assert boxes(load(job)[0])["1.jpg"] == [("of 1", 1, 1, 2, 2)]


@pytest.mark.parametrize(
    ("name", "category", "message"),
    [
        ("a\0b.jpg", "dog", 'L: image 1: "file_name" is missing'),
        ("", "dog", 'L: image 1: "file_name" is missing'),
        ("a.jpg", None, 'L: annotation 1: its category has no "name"'),
        ("a.jpg", " ", 'L: annotation 1: its category has no "name"'),
    ],
)
def test_coco_without_boxes_needs_its_names_too(name, category, message):
    document = {
        "images": [{"id": 1, "file_name": name}],
        "categories": [{"id": 1, "name": category}],
        "annotations": [{"image_id": 1, "category_id": 1}],
    }
    assert message in refusal(json.dumps(document))


def test_a_category_without_a_box_keeps_its_number():
    entries = read(json.dumps(coco({"a.jpg": [("dog", 1, 2, 3, 4)]})))
    assert (entries.classes, entries.label.labels.tolist()) == (("bär", "dog"), [1])
    assert read(json.dumps(coco({"a.jpg": []}))).classes == ("bär", "dog")


def test_coco_keeps_its_images_ids_unless_they_are_the_names():
    document = coco({"a.jpg": [], "b.jpg": []})
    assert cells_of(read(json.dumps(document))) == [(0,), (7,)]
    for image in document["images"]:
        image["id"] = image["file_name"]
    assert not read(json.dumps(document)).columns


def test_keep_takes_a_key_of_cocos_images(tmp_path):
    (tmp_path / "L").write_text(changed("images", 1, license="CC"))
    entries = load(Job(tmp_path, tmp_path / "L", "out", to="sframe", keep="license"))[0]
    assert cells_of(entries) == [(0, None), (7, "CC"), (14, None)]
    with pytest.raises(ConvertError, match=r'no image in .* has "camera"'):
        load(Job(tmp_path, tmp_path / "L", "out", to="sframe", keep="camera"))


def test_coco_images_of_one_name_are_one_unless_they_differ():
    entries = read(changed("images", 2, file_name="./a.jpg"))
    assert [(name, len(own)) for name, own in boxes(entries).items()] == [
        ("a.jpg", 3),
        ("empty.jpg", 0),
    ]
    assert cells_of(entries) == [(0,), (7,)]
    said = refusal(changed("images", 2, file_name="a.jpg", width=9))
    assert 'image 3: the image with the id 0 is called a.jpg too, but has another "width"' in said


def test_coco_categories_of_one_name_are_one_unless_they_differ():
    document = json.loads(changed("categories", 1, name="dog", supercategory="food"))
    assert read(json.dumps(document)).classes == ("dog",)
    document["categories"][0]["supercategory"] = "animal"
    assert "18 and 90 are both named 'dog'" in refusal(json.dumps(document))
    del document["annotations"][-1]  # Roboflow names an unused category like a used one.
    assert read(json.dumps(document)).classes == ("dog",)


def test_fractions_are_refused_though_some_boxes_reach_past_1():
    fractions = [("dog", 0.25, 0.25, 0.5, 0.5), ("dog", 0, 0.25, 1.0000001, 0.5)]
    for others in ([], [("dog", 5, 5, 20, 20)]):
        assert "like fractions" in refusal(json.dumps(coco({"a.jpg": fractions + others})))
    stray = {"a.jpg": fractions[:1] + TRUTH["a.jpg"]}
    assert boxes(read(json.dumps(coco(stray)))) == stray


def test_a_voc_name_that_fits_two_images_is_refused():
    assert "may be a.jpg or a.png" in refusal(voc("a", []), ["a.jpg", "a.png"])
    assert list(boxes(read(voc("a.png", []), ["a.jpg", "a.png"]))) == ["a.png"]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text("a./\\\0\ud800-17 ", max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("id"), inner),
    max_leaves=5,
)


@given(st.data(), st.booleans())
def test_any_value_in_coco_gives_entries_or_a_clear_error(data, has_boxes):
    document = coco()
    for item in () if has_boxes else document["annotations"]:
        item.update(bbox=None, category_id=18)
    item = data.draw(st.sampled_from([item for part in document.values() for item in part]))
    item[data.draw(st.sampled_from(list(item)))] = data.draw(JSON)
    with contextlib.suppress(ConvertError):
        entries = read(json.dumps(document))
        assert set(map(len, cells_of(entries))) == {len(entries.columns)}
