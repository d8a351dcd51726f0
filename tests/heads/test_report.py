import base64
import html
import re
from xml.etree import ElementTree

import featstore_heads
from tests.browser import rendered
from tests.heads import cohorts

IDS = ["007", "07", "7", "1e5", "NA", "=1+1", "@a", 'é, "x"', "<img src=x onerror=alert(1)>", "a-b"]
CLASSES = ["<script>document.title='run'</script>", "+ve"]


def test_the_page_shows_the_results_offline(trained):
    page = rendered(trained.report)
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())
    for levels in trained.results.metrics.auc.values():
        for found in levels.values():
            assert f"{found.value:.3f} ({found.low:.3f} to {found.high:.3f})" in text
    assert "The positive class is 1" in text
    assert "paper" not in text
    assert page.count("<svg") == page.count("Save as SVG") == 8
    assert page.count('src="data:image/') == 6 * 3
    assert not re.search(
        r'(src|href)="(?!data:|#)|url\(|<script|\bnan\b', page.replace("base64", "")
    )
    worst = min(
        trained.predictions, key=lambda row: abs(1 - int(row["label"]) - row["probability"])
    )
    assert re.search(r"<b>(s\d+-\d)</b>", page)[1] == worst["slide"]


def test_ids_and_labels_stay_text_in_the_page_and_the_tables(tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 5, ids=IDS, classes=CLASSES)
    result = made.train(tmp_path / "model", positive="+ve")
    page = rendered(result.report)
    assert "<script" not in page
    assert "<img src=x" not in page.replace("of <img", "")
    assert html.escape(CLASSES[0], quote=False) in page
    assert str(tmp_path) not in page

    featstore_heads.score(result.model, made.path, out=tmp_path / "out.csv")
    expected = sorted("'" * (slide[0] in "=@") + slide for slide in IDS)
    for table in ("out.csv", "model/predictions.csv", "model/folds.csv"):
        assert sorted(row["slide"] for row in cohorts.read_csv(tmp_path / table)) == expected
    assert cohorts.read_csv(tmp_path / "out.csv")[0]["positive_class"] == "'+ve"
    again = made.train(tmp_path / "again", positive="+ve", folds_from=result.model)
    assert again.predictions == result.predictions


def test_the_page_says_when_independence_is_only_the_users_word(trained, newcomers, tmp_path):
    for word in (False, True):
        options = {"out": tmp_path / f"{word}.csv", "labels": newcomers.labels, "independent": word}
        result = featstore_heads.score(trained.model, newcomers.path, **options)
        page = result.report.read_text(encoding="utf-8")
        assert ("training never saw" in page, "the user declared" in page) == (not word, word)
        assert result.to_json()["validation"]["independent"] == word


def test_figures_save_as_svg_and_the_contents_lead_somewhere(tmp_path):
    names = ["EBV", "a<b & c", "bell\a"]
    result = cohorts.make(tmp_path, [0, 1, 2] * 5, classes=names, scales=["10x"]).train(
        tmp_path / "m"
    )
    page = result.report.read_text(encoding="utf-8")
    assert re.findall('href="#(.*?)"', page) == re.findall('<h2 id="(.*?)"', page) != []
    saved = dict(re.findall('download="(.*?)" href="data:image/svg.xml;base64,(.*?)"', page))
    drawn = {name: ElementTree.fromstring(base64.b64decode(svg)) for name, svg in saved.items()}
    plot = drawn["roc-of-each-class-by-slide.svg"]
    own = result.results.metrics.per_class["a<b & c"].auc
    assert f"a<b & c: AUC {own.value:.3f} ({own.low:.3f} to {own.high:.3f})" in plot.itertext()
    assert len(plot.findall("{http://www.w3.org/2000/svg}polygon")) == 3


def test_the_paper_is_mentioned_for_its_own_question(tmp_path):
    made = cohorts.make(tmp_path, [0, 1] * 3, classes=["other", "EBV"], scales=["10x"])
    result = made.train(tmp_path / "model", positive="EBV", folds=3)
    assert "the paper splits by slide" in result.report.read_text(encoding="utf-8")
