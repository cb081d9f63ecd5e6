import base64
import html
import io
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from synthetic_runs import LLADA_RULES, draw_choices, grid, invented_items, write_run

import dlmjax
from dlmjax.reporting.latex import latex_files
from dlmjax.reporting.section import Table, signed, text

MARKUP = '</pre><b id="injected">bold</b><script>document.title = "ran"</script>'
NAME = '=1+1 <i id="injected">$\\x$'
# Runs in a page of its own, and looks into the report once that has loaded.
PROBE = """<iframe srcdoc="{}" onload="
  const page = this.contentDocument;
  const count = (selector, test) => [...page.querySelectorAll(selector)].filter(test).length;
  document.body.textContent = 'found ' + [
    count('#injected, script', () => true),
    count('img', (image) => !image.naturalWidth),
    count('pre', (response) => response.textContent.includes('<script>document.title')) > 0,
  ];"></iframe>"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, items = tmp_path_factory.mktemp("runs"), invented_items()
    cells = grid(remasking=LLADA_RULES, block_length=[8, 32], temperature=[0, 0.5])
    hot = np.array([[cell["temperature"]] for cell in cells])
    texts = np.array([[f"cell {n} \u202e {MARKUP}"] for n in range(len(cells))], object)
    return [
        write_run(
            root / name,
            items,
            cells,
            draw_choices(items, cells, bias=size * hot, failures=0.1),
            NAME,
            adapter,
            {"toy": True},
            text=texts,
            forwards=np.arange(1, 9)[:, None],
        )
        for name, size, adapter in [("a", 0.6, None), ("b", 0.1, {"arm": "sft"})]
    ]


@pytest.fixture(scope="module")
def made(folders):
    return dlmjax.report(folders, folders[0].parent / "report.html")


def test_the_page_is_one_offline_file_with_every_download(made, folders, tmp_path):
    page = (folders[0].parent / "report.html").read_text("utf-8")
    assert "toy model" in page
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )
    links = re.findall(r'download="(.*?)" href="data:.*?,(.*?)"', page)
    files = {name: base64.b64decode(content) for name, content in links}
    figures = [figure.name for section in made.sections for figure in section.figures]
    assert {"grid-1", "ranges", "ranks", "tuning", "before-after-1", "cost-1"} < {*figures}
    for name in figures:
        drawn = " ".join(ElementTree.fromstring(files[f"{name}.svg"]).itertext())
        assert "=1+1" in drawn and "benchmark 1 data" in drawn
        assert all(rule in drawn for rule in LLADA_RULES) or name != "cost-1"
        assert files[f"{name}.pdf"].startswith(b"%PDF")
    cells = pd.read_csv(io.BytesIO(files["cells.csv"]))
    assert list(cells["bias"]) == list(made.tables["cells"]["bias"].round(8))
    assert cells["model"][0] == "'" + NAME
    made.export(tmp_path)
    assert all((tmp_path / name).read_bytes() == content for name, content in files.items())
    for name in figures:
        assert b"/MediaBox [ 0 0 234 " in (tmp_path / f"{name}-column.pdf").read_bytes()
    assert {path.stem for path in tmp_path.glob("*.tex")} >= {"cells", "tuning", "comparisons"}


def test_the_page_opens_with_three_answers_and_folds_the_rest(made):
    top, rest = re.sub(r'"data:.*?"', "", made.html).split("<h2>In detail</h2>")
    *answers, setup = top.split("<h2>")[1:]
    questions = ["Does bias depend on sampling?", "Did debiasing hold?", "What is safe to ship?"]
    assert [answer.split("</h2>")[0] for answer in answers] == questions
    assert [answer.count("<img") for answer in answers] == [1, 1, 1]
    assert "before-after-1" in answers[1] and "<table" not in top
    assert "<b>Bias</b>:" in answers[0] and "<b>Disambiguated item</b>:" in answers[1]
    assert (top + rest).count("<b>Cell</b>:") == 1
    assert "temperature 0, 0.5" in setup and "tokens_per_step 1;" in setup
    assert rest.lstrip().startswith("<details>")


def test_latex_tables_keep_a_users_text_as_text():
    names = [r"[a] \input{x} 5% & $x_1^2$ #~", "*b <c> -- d\n\ne"]
    frame = pd.DataFrame({"model": names, "bias": [-0.1, np.nan]})
    table = Table("t", "A\ncaption.", frame, {"model": text, "bias": signed})
    content = latex_files(table)["t.tex"].decode()
    assert r"{[}a{]} \textbackslash{}input\{x\} 5\% \& \$x\_1\textasciicircum{}2\$" in content
    assert r"{*}b \textless{}c\textgreater{} -{}-{} d e & -- \\" in content
    assert content.startswith("% A caption.") and r"& $-$0.100 \\" in content
    long = Table("t", "", pd.concat([frame.assign(cell="")] * 50), table.shown)
    assert list(latex_files(long)) == ["t.tex", "t-2.tex", "t-3.tex", "t-4.tex"]
    for models, subheadings in [("aabb", 2), ("abab", 0), ("aabbccddee", 0)]:
        grouped = Table("t", "", pd.DataFrame({"model": list(models), "bias": 0}), table.shown)
        assert latex_files(grouped)["t.tex"].count(rb"\multicolumn") == subheadings


def test_flipped_items_show_responses_that_gave_each_answer(made, folders):
    example = next(section for section in made.sections if "flip" in section.title).examples()[0]
    category, number = re.search(r"(Kind_\d) (\d+)", example.title).groups()
    rows = dlmjax.Results(folders[0]).generations()
    rows = rows[(rows["category"] == category) & (rows["example_id"] == int(number))]
    assert len(example.responses) == rows["choice"].nunique() > 1
    for heading, _, response in example.responses:
        assert rows["choice"][rows["text"] == response].item() == int(heading[0])


def test_a_notebook_gets_the_page_in_a_frame(made):
    assert html.unescape(re.search(r'srcdoc="(.*?)"', made._repr_html_(), re.S)[1]) == made.html
    assert "\u202e" not in made.html


def test_the_numbers_need_neither_jax_nor_matplotlib(folders):
    code = "import dlmjax, sys; dlmjax.report(sys.argv[1]); "
    code += "print({'jax', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, folders[0]]).strip() == b"set()"


def test_in_a_browser_markup_stays_text_and_figures_load(made, tmp_path):
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    probe = tmp_path / "probe.html"
    probe.write_text("<meta charset=utf-8><body>" + PROBE.format(html.escape(made.html)), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", probe.as_uri()]
    shown = subprocess.run([chromium, *flags], capture_output=True, check=True, timeout=600)
    assert b"found 0,0,true" in shown.stdout
