"""`lightning-diloco report`, on hand-made logs, on those of real runs, and in a browser."""

import csv
import io
import math
import re
import shutil
from functools import partial
from html import unescape
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.command.main import main
from lightning_diloco.command.report.finding import read_runs
from lightning_diloco.store.reading import describe_sites
from tests.ranks import run
from tests.rigs.tools import wait_until
from tests.store.sites import FAST, both, results, start
from tests.training import Regressor, make_trainer

# Written by Lightning's TensorBoardLogger with tensorboard itself. Step 10 n has a loss of 1 / n, for n from 1 to 5.
EVENTS = Path(__file__).with_name("sample_tensorboard")
MARKUP = "<img src=x onerror=alert(1)>`$x$`"


def rounds(count=10, first=1, **metrics):
    """Rounds of 30 steps and 10 s, of which a sync takes 0.1 s unless `metrics` says otherwise."""
    usual = {"round_seconds": 10.0, "sync_seconds": 0.1, "wait_seconds": 0.0, "save_seconds": 0.0, "bytes_sent": 1e6}
    usual |= {"drift": 0.5, "pseudo_gradient_norm": 0.25, "step_seconds_0": 0.3, "step_seconds_1": 0.3}
    for number in range(first, first + count):
        row = usual | {"round": number, "train_loss": 1 / number} | metrics
        yield {"step": 30 * number} | {f"diloco/{name}": value for name, value in row.items() if value is not None}


def as_csv(rows):
    rows, text = list(rows), io.StringIO()
    writer = csv.DictWriter(text, sorted({name for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def log(folder, content):
    folder.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else as_csv(content)
    (folder / "metrics.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def page(*paths):
        assert main(["report", *map(str, paths)]) == 0, capsys.readouterr().err
        assert capsys.readouterr().out == f"{tmp_path}/report.html\n"
        return (tmp_path / "report.html").read_text()

    return page


def words(page):
    return unescape(re.sub(r"<svg.*?</svg>|<style>.*?</style>|<[^>]*>", "", page, flags=re.S))


def plots(page):
    return re.findall(r"<figure><h3>(.*?)</h3>", page)


@pytest.mark.parametrize(
    ("metrics", "phrases"),
    [
        ({}, ["99% of its 100.0 s computing", "Nothing held it back", "Each replica sent 10.0 MB"]),
        ({"sync_seconds": 5.0}, ["50% of", "The link held it back: transfers took 50%", "diloco_auto", "from 30 to"]),
        ({"sync_seconds": 4.0, "wait_seconds": 3.0}, ["60% of", "Waiting for other replicas", "took 30%"]),
        ({"step_seconds_0": 0.6}, ["Replica 0 held it back", "waited for 50%"]),
        ({"save_seconds": 2.0}, ["79% of", "Saves held it back: they took 20%", "DiLoCoCheckpoint"]),
        ({"left_out": 1}, ["left out in 10 rounds"]),
        ({"train_loss": math.nan, "drift": math.inf}, ["not finite 10 times, first at step 30"]),
        ({"round_seconds": None, "sync_seconds": None}, ["lacks the times"]),
        ({"round_seconds": None, "sync_seconds": 2.0, "compute_share": 0.8}, ["80% of its 100.0 s"]),
    ],
)
def test_the_verdict(report, tmp_path, metrics, phrases):
    text = words(report(log(tmp_path / "run", rounds(**metrics))))
    assert [phrase for phrase in phrases if phrase not in text] == [], text


def test_runs_are_drawn_together_with_one_of_ddp(report, tmp_path):
    ours = log(tmp_path / "ours", [*rounds(), {"step": 200, "val_loss": 0.5}])
    ddp = log(tmp_path / "ddp", [{"step": 100, "train_loss": 2, "val_loss": 0.8}, {"step": 300, "val_loss": 0.4}])
    page = report(ours, ddp)
    assert "At step 200 the validation loss is 0.5 for run 1, 0.6 for run 2" in words(page)
    assert all(str(path) in page.partition("Loss by step")[2].partition("</figure>")[0] for path in (ours, ddp))
    assert len(plots(page)) == 6


def test_a_resumed_run_is_one_run_and_a_new_one_another(tmp_path):
    log(tmp_path / "version_0", rounds(6))
    log(tmp_path / "version_1", rounds(6, first=5, train_loss=7))
    log(tmp_path / "version_2", rounds(2))
    resumed, new = read_runs([str(tmp_path)])
    assert resumed.own("train_loss").values.tolist() == [1, 1 / 2, 1 / 3, 1 / 4, *[7] * 6]
    assert (resumed.last_step, new.last_step) == (300, 60)


@pytest.mark.parametrize("content", ["", "step,epoch\n"])
def test_an_empty_run(report, tmp_path, content):
    assert "logged nothing yet" in report(log(tmp_path / "run", content))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
        lambda text: text + ",,,,\n\n",
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
    ids=["bom", "cr", "decimal comma", "sep line", "utf-16", "quotes", "empty rows", "sorted"],
)
def test_a_csv_that_a_spreadsheet_has_saved_gives_the_same_page(report, tmp_path, resave):
    clean = report(log(tmp_path / "run", rounds()))
    assert report(log(tmp_path / "run", resave(as_csv(rounds())))) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\3\4", "workbook"),
        ("loss\n1\n", 'column "step"'),
        ("step;loss\n1.000;2\n", "no plain whole number"),
        ("step,loss\n1,01-Feb\n", "'01-Feb' is no plain number"),
        ("step,loss\n1,2,3\n", "Line 2"),
        (None, "holds no metrics.csv"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, capsys, content, message):
    folder = tmp_path if content is None else log(tmp_path, content)
    assert main(["report", str(folder), "--output", str(tmp_path / "page.html")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "page.html").exists()


def test_the_output_never_replaces_a_log(tmp_path, capsys):
    assert main(["report", str(log(tmp_path, rounds())), "--output", str(tmp_path / "metrics.csv")]) == 2
    assert (tmp_path / "metrics.csv").read_text() == as_csv(rounds())


def test_a_long_run_gives_a_small_page(report, tmp_path):
    page = report(log(tmp_path / "run", rounds(100_000)))
    assert len(page) < 10**6 and "step 3,000,000" in page


def test_tensorboard_logs_are_read_also_while_they_are_written(report, tmp_path):
    (whole,) = read_runs([str(EVENTS)])
    assert whole.own("train_loss").steps.tolist() == [10, 20, 30, 40, 50]
    assert whole.own("train_loss").values.tolist() == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4, 1 / 5])
    assert "Loss by time" in plots(report(EVENTS))
    (file,) = shutil.copytree(EVENTS, tmp_path / "live").glob("events.*")
    file.write_bytes(file.read_bytes()[:-9])
    assert read_runs([str(file.parent)])[0].own("train_loss").steps.tolist() == [10, 20, 30, 40]


def train(folder, max_steps):
    callbacks = [DiLoCoCheckpoint(folder / "saves", every_n_rounds=2)]
    trainer = make_trainer(FAST, max_steps=max_steps, logger=CSVLogger(folder), callbacks=callbacks)
    trainer.fit(Regressor(), ckpt_path="last")
    return float(trainer.callback_metrics["val_loss"])


def test_a_real_run_that_was_resumed(report, tmp_path):
    run(train, 2, tmp_path / "run", 12)
    loss = run(train, 2, tmp_path / "run", 24)[0]
    (found,) = read_runs([str(tmp_path / "run")])
    assert found.own("round").values.tolist() == list(range(1, 9))
    assert found.parts["saving"].sum() > 0
    page = report(tmp_path / "run")
    assert f"last validation loss is {loss:.4g}" in page and len(plots(page)) == 6


def await_heartbeats(url, trainer):
    """Clean-up leaves everything in place while a site's latest heartbeat says that it is loading a snapshot."""
    wait_until(lambda: [site["step"] >= 30 for site in describe_sites(url).values()] == [True, True], "the heartbeats")


def test_a_bucket_shows_the_rounds_that_clean_up_has_removed(report, tmp_path):
    url = str(tmp_path / "run")
    options = {"store": {"snapshot_every_n_rounds": 2}, "actions": {31: partial(await_heartbeats, url)}}
    first, _ = both(url, max_steps=90, pace=0.03, limit_val_batches=1, **options)
    assert len(list(tmp_path.glob("run/syncs/*/manifest.json"))) < 30
    (found,) = read_runs([url])
    losses = [metrics["train_loss"] for metrics in first["rounds"].values()]
    assert found.own("train_loss").values.tolist() == pytest.approx(losses)
    assert [share.values.tolist() for share in found.by_replica("share").values()] == [[0.5] * 30] * 2
    page = report(url)
    assert {"Sites", "Time of each round", "Traffic"} <= set(plots(page))
    assert "It has ended" in page and "last validation loss" in page


class ValidationFile(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_validation_end(self, trainer, module):
        with self.path.open("a") as file:
            print(float(trainer.callback_metrics["val_loss"]), file=file)


def test_a_bucket_has_each_validation_at_its_step_and_the_one_after_the_last_sync(report, tmp_path):
    url = str(tmp_path / "run")
    options = {"limit_val_batches": 1, "val_check_interval": 4, "check_val_every_n_epoch": None}
    options |= {"callbacks": [ValidationFile(tmp_path / "losses")], "store": {"replicas": None}}
    results(start(url, 0, max_steps=12, **options))
    losses = [float(line) for line in (tmp_path / "losses").read_text().splitlines()]
    (found,) = read_runs([url])
    steps, values = found.loss(of_validation=True)
    assert steps.tolist() == [4, 8, 12] and values.tolist() == pytest.approx(losses, rel=1e-4)
    assert f"last validation loss is {losses[-1]:.4g}" in report(url)


@pytest.mark.system
@pytest.mark.parametrize("width", [1400, 360])
def test_in_a_browser(report, tmp_path, width):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    rows = [*rounds(share_0=0.25, share_1=0.75), {"step": 60, f"val_loss {MARKUP}": 1}]
    report(log(tmp_path / (MARKUP + "x" * 100), rows), log(tmp_path / "other", rounds(sync_seconds=5.0)))
    url, requests, messages = (tmp_path / "report.html").as_uri(), [], []
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda message: messages.append(str(message)))
        page.goto(url)
        assert MARKUP in page.inner_text(".verdict") and page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        boxes = [plot.bounding_box() for plot in page.locator("svg").all()]
    assert (requests, messages) == ([url], [])
    assert len(boxes) == 10 and all(box["width"] > 280 and box["height"] > 150 for box in boxes)
