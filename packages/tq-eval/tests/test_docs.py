import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer

from tq_eval.cli import app

ROOT = Path(__file__).parents[3]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])

SMALL_SIZES = {"compare": ["--tokens=256"], "eval": ["--scored=32", "--samples=1", "--needles=1"]}


def blocks(language):
    return [
        pytest.param(code, id=str(page.relative_to(ROOT)))
        for page in PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


def tq_commands(script):
    lines = script.replace("\\\n", "").replace("$COMMON", "").splitlines()
    found = (re.match(r"(?:\w+=\S+ )*(?:uv run )?(?:tq|python -m tq_eval) (.*)", x) for x in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.mark.parametrize("code", blocks("python"))
def test_examples_run(code, tmp_path, monkeypatch):
    for module in re.findall(r"^from (lm_eval|vllm)\b", code, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("script", [block for block in blocks("sh") if tq_commands(*block.values)])
def test_tq_commands_parse_and_those_for_any_model_run(script, tq, chatty):
    """A command that names its model, or a benchmark, is too long to run here."""
    commands = tq_commands(script)
    for words in commands:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        _, extra, _ = command.make_parser(command.context_class(command)).parse_args(list(words))
        assert not extra
    if all(w[0] in ("compare", "eval", "report") and "--model" not in w for w in commands):
        for words in commands:
            small = SMALL_SIZES.get(words[0])
            result = tq(*words, *(["--model", chatty, *small] if small else []))
            assert result.exit_code == 0, result.output


def drawing(path):
    """An SVG's labels and colours, and its coordinates. Its ids are random, and are left out."""
    words, numbers = [], []
    for element in ElementTree.parse(path).iter():
        words.append((element.tag, (element.text or "").strip(), element.get("style")))
        geometry = " ".join(element.get(name, "") for name in ("d", "x", "y", "transform"))
        numbers += map(float, re.findall(r"-?\d+\.?\d*", geometry))
    return words, numbers


def test_the_published_results_still_open_and_give_the_published_plots(tq):
    published = ROOT / "docs/results"
    assert tq("report", published, "--plots", "plots").exit_code == 0
    drawn = sorted(path.name for path in Path("plots").iterdir())
    assert drawn == sorted(path.name for path in published.glob("*.svg"))
    for name in drawn:
        words, numbers = drawing(Path("plots", name))
        expected_words, expected_numbers = drawing(published / name)
        assert words == expected_words, name
        assert numbers == pytest.approx(expected_numbers, abs=0.5), f"{name}, in points"


def test_no_command_looks_for_our_names_on_an_index():
    """pip would also look for the siblings of a folder there, so it gets wheels only."""
    for page in PAGES:
        for uv, arguments in re.findall(r"(uv )?pip install ([^`\n]+)", page.read_text("utf-8")):
            for word in shlex.split(arguments, comments=True):
                if re.search(r"tq[-_]", word):
                    local = uv and re.match(r"packages/|tq-\w+ @ git\+", word)
                    assert local or word.endswith(".whl"), f"{page}: {word}"


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            path = page.parent / (target or page.name)
            assert path.exists(), f"{page}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page}: {target}#{anchor}"
