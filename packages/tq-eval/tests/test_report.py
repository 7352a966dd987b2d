import base64
import json
import resource
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tq_eval.results import summary
from tq_eval.results.file import ResultHeader, ScoredSample, ServingResult, read_results, resume
from tq_eval.results.provenance import Provenance

NAME = "<img src=x onerror=alert(1)> $\\a$ & 模型"
ANSWER = "</td><script>alert(2)</script>{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            kind, encoded = dict(attributes)["src"].split(",")
            assert kind == "data:image/svg+xml;base64"
            self.images.append(" ".join(ElementTree.XML(base64.b64decode(encoded)).itertext()))

    def handle_data(self, data):
        self.text += data


def needle(cache, number, score, length=1024):
    fields = {"depth": number / 40, "expected": "42", "answer": "42" if score else ANSWER}
    values = {"score": [score]}
    return ScoredSample(
        cache=cache, task="needle", length=length, id=str(number), values=values, **fields
    )


@pytest.fixture
def results(tq):
    with resume(
        None, ResultHeader(model=NAME, engine="transformers", settings={"x": ANSWER})
    ) as file:
        file.add(Provenance(command=ANSWER, machine=ANSWER, commit="c0ffee"))
        for cache, bits, kl in ("exact", 32, 0), ("fp8", 8, 0.01), ("tq4", 4.5, 0.001):
            values = {"kl": [kl] * 32, "top1": [1] * 32, "nll": [2 + kl] * 32}
            file.add(
                ScoredSample(cache=cache, task="text", length=512, id="a", values=values, bits=bits)
            )
        for number in range(4):
            file.add(needle("exact", number, 1))
            file.add(needle("tq4", number, number > 0))
    with resume(None, ResultHeader(model="served", engine="vllm", settings={})) as served:
        speeds = {"first_token_ms": 5, "per_token_ms": 1, "output_tokens_per_second": 321}
        served.add(ServingResult(cache="tq4", context=1024, status="ok", **speeds))
        served.add(ServingResult(cache="fp8", context=1024, status="stalled", cause=ANSWER))
    return file.path


def test_the_page_stands_alone_and_users_text_stays_text(tq, results):
    result = tq("report", "--plots", "plots", "--json", "out.json")
    assert result.exit_code == 0, result.output
    page = Page("tq-report.html")
    assert not {"script", "link", "iframe"} & page.tags
    assert NAME in page.text
    assert "commit c0ffee" in page.text
    assert page.text.count(ANSWER) == 5
    fidelity, needles, speed = page.images
    assert NAME in fidelity
    assert "fp8 (simulated)" in fidelity
    assert "depth" in needles
    assert "ms per token" in speed
    assert "321.0" in page.text
    assert "fp8 (stalled)" in page.text
    assert len(list(Path("plots").glob("*.svg"))) == 3
    row = json.loads(Path("out.json").read_text())["files"][0]["scores"][1]
    assert (row["change"]["mean"], row["same_answer"]["mean"]) == (-0.25, 0.75)


def test_a_failed_report_leaves_the_earlier_page(tq, refusal, results):
    assert tq("report").exit_code == 0
    before, limits = Path("tq-report.html").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert "too large" in refusal("report")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("tq-report.html").read_bytes() == before


def test_a_change_is_paired_by_sample(results):
    file = read_results(results)
    file.entries = [needle(cache, n, n % 2) for n in range(40) for cache in ("tq4", "exact")]
    file.entries += [needle("exact", n, 1) for n in range(40, 80)]
    row = next(row for row in summary.scores(file) if row.cache == "tq4")
    assert (row.samples, row.change.mean) == (40, 0)
    assert row.change.high < (row.score.high - row.score.mean) / 2


def test_bad_input_gets_a_message_and_loses_nothing(refusal, results):
    before = results.read_bytes()
    assert "would be overwritten" in refusal("report", "--output", results)
    assert results.read_bytes() == before
    assert "there are no results in ." in refusal("report", ".")
    results.write_bytes(before.replace(b'"length":512', b'"length":"long"', 1))
    assert "line 3: length" in refusal("report")
