"""`inspect --html`, in a real browser."""

import html
import json
import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from support import expected, flip_bit, member_range, run, source_of

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
HELPERS = """
const text = (selector) => [...document.querySelectorAll(selector)].map((element) => element.textContent);
const names = () => text("#rows .row > :first-child");
function search(words) {
  document.getElementById("search").value = words;
  document.getElementById("search").dispatchEvent(new Event("input"));
}
"""


@pytest.fixture
def browse(tmp_path):
    """Makes the report of `source`, loads it, and returns what the JavaScript `body` does."""

    def evaluate(source, body):
        run("inspect", source, "--html", tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        assert not re.search(r"https?://|<link|<script src", page)
        errors = "<script>const errors = []; onerror = (message) => errors.push(message)</script>"
        probe = f"""<pre id="probe"></pre><script>{HELPERS}
            document.getElementById("probe").textContent = JSON.stringify([(() => {{ {body} }})(), errors])</script>"""
        (tmp_path / "probe.html").write_text(page.replace("<header>", errors + "<header>", 1) + probe)
        command = [os.environ.get("CHROMIUM", "chromium"), "--headless", "--disable-gpu", "--no-first-run", *OFFLINE]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0) + ["--window-size=1400,1200", "--dump-dom"]
        dom = subprocess.run(
            [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=300
        )
        found, errors = json.loads(html.unescape(re.search('<pre id="probe">(.*?)</pre>', dom.stdout, re.DOTALL)[1]))
        assert errors == []
        return found

    return evaluate


def test_statistics_ranks_findings_and_imports_are_shown(browse, copy_of):
    folder = copy_of("deepspeed/zero3-bf16-w4")
    (shard,) = folder.rglob("*rank_2_mp_rank_00_optim_states.pt")
    flip_bit(shard, member_range(shard, "serialization_id").start)
    body = """search("embed"); document.querySelector("#rows .row").click();
        const map = document.getElementById("map");
        const painted = map.getContext("2d").getImageData(200, 0, map.width - 200, map.height).data.some(Boolean);
        return [text("#rows .row > span"), text("#detail > div:has(.swatch)"), text("#verdict, #findings li"),
                text("#imports li"), text("#kinds span"), painted]"""
    cells, parts, findings, imports, kinds, painted = browse(folder, body)
    weight = expected("deepspeed/zero3-bf16-w4")[cells[0]]
    wanted = [weight.min(), weight.max(), weight.mean(), weight.std(correction=0)]
    assert [float(cell) for cell in cells[4:8]] == pytest.approx([float(number) for number in wanted], rel=0.05)
    share = -(-weight.numel() // 4)
    assert parts[1] == f"rank 1: flat {share}:{2 * share}"
    assert findings[0] == "Damaged: 1 finding." and "fails its checksum" in findings[1] and "rank 2" in findings[1]
    assert any(line.startswith("unknown deepspeed.") for line in imports)
    assert "exp_avg_sq (fp32)" in kinds and painted


def test_names_that_look_like_html_stay_text(browse, tmp_path):
    names = [
        '<img src=x onerror="window.hit=1">',
        "</script><script>window.hit=1</script>",
        "<!--<script>",
        "/*script*/&amp;",
    ]
    source = tmp_path / "<img src=y>.safetensors"
    save_file({name: torch.full((3, 3), float("nan")) for name in names}, source)
    body = 'return [names(), text("#findings li").length, document.images.length, "hit" in window, text("h1")]'
    shown, *rest = browse(source, body)
    assert (sorted(shown), rest) == (sorted(names), [4, 0, False, [str(source)]])


def test_ten_thousand_tensors_make_few_elements_and_can_be_searched_and_sorted(browse, tmp_path):
    save_file(
        {f"layers.{n}.weight": torch.full((4, 4), float(n)) for n in range(10_000)}, tmp_path / "many.safetensors"
    )
    body = """const elements = document.querySelectorAll("*").length;
        search("LAYERS.777 fp32"); const found = names().length;
        [...document.querySelectorAll("#head button")].find((button) => button.textContent === "Max").click();
        return [elements, found, names()[0], text("#shown")[0]]"""
    elements, *rest = browse(tmp_path / "many.safetensors", body)
    assert elements < 1000 and rest == [11, "layers.7779.weight", "11 of 10,000"]


@pytest.mark.parametrize("case", ["pytorch/torch-dtypes", "pytorch/torch-sparse", "pytorch/dcp-fsdp-tp"])
def test_every_row_opens(browse, case):
    body = """return names().map((_, index) => {
        document.querySelectorAll("#rows .row")[index].click(); return text("#detail h3")[0] }).length"""
    assert browse(source_of(case), body) > 1


def test_only_an_earlier_report_is_replaced(copy_of, tmp_path):
    (source,) = copy_of("pytorch/torch-state-dict").iterdir()
    for _ in range(2):
        run("inspect", source, "--html", tmp_path / "report.html")
    (tmp_path / "mine.html").write_text("<html>mine")
    for taken in (source, tmp_path / "mine.html"):
        before = taken.read_bytes()
        run("inspect", source, "--html", taken, status=2)
        assert taken.read_bytes() == before
