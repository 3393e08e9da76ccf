"""Every spelling of a place works or is refused, in every option."""

import os
import shutil
from functools import partial
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_diloco import DiLoCoCheckpoint, StoreExchange, load_global_weights
from lightning_diloco.command.main import main
from lightning_diloco.storage.folder import Folder, split_url
from tests.checkpoint.runs import ROUNDS, saves_in, train
from tests.ranks import run
from tests.training import Regressor, make_trainer

SAMPLE = Path(__file__).parent.parent / "checkpoint/samples/version-1"
REFUSED = [
    "s3:/bucket/run",
    Path("s3://bucket/run"),
    "S3:/bucket/run",
    "s3:bucket/run",
    "s3:///bucket/run",
    "s3://bucket//run",
    "s3://bucket/a/../run",
    "s3:// bucket/run",
    "./s3://bucket/run",
    " s3://bucket/run",
    "s3://bucket/run\n",
    "s4://bucket/run",
    "simplecache::s3://bucket/run",
    "file://relative/run",
    "file:relative/run",
    " /data/run",
    "~nobody-has-this-name/run",
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory is another folder, and must stay empty."""
    for name in ("my home", "cwd"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    monkeypatch.chdir(tmp_path / "cwd")
    yield tmp_path / "my home"
    assert not os.listdir(tmp_path / "cwd")


def test_spellings_of_a_local_folder(home):
    run = shutil.copytree(SAMPLE, home / "run")
    urls = [f"file://{run}", f"FILE://localhost{run}/", Path(f"file://{run}"), run.as_uri(), "~/run", f"{home}//./run"]
    for index, url in enumerate(urls):
        assert {Folder(url).root, DiLoCoCheckpoint(url).dirpath} == {str(run)}
        assert Path(StoreExchange(url, replica=0, replicas=1).url) == run
        assert load_global_weights(f"{url}/last.ckpt")["weight"] == pytest.approx(0.468)
        assert main(["export", str(url), f"{url}/{index}.safetensors"]) == 0 and (run / f"{index}.safetensors").exists()


def test_spellings_of_a_bucket():
    for url in ("S3://Bucket/Run", "s3://Bucket/Run/"):
        given = DiLoCoCheckpoint(url).dirpath, StoreExchange(url, replica=0, replicas=1).url
        assert {each.rstrip("/") for each in given} == {split_url(f"{url}/last.ckpt")[0].root} == {"s3://Bucket/Run"}
    for url in ("s3://last.ckpt", "s3://bucket/run/"):
        with pytest.raises(ValueError, match="not a file"):
            load_global_weights(url)


@pytest.mark.parametrize("url", REFUSED, ids=repr)
def test_a_doubtful_spelling_is_refused(home, url, capsys):
    file = f"{url}/last.ckpt"
    for use, given in [
        (DiLoCoCheckpoint, url),
        (partial(StoreExchange, replica=0, replicas=1), url),
        (load_global_weights, file),
    ]:
        with pytest.raises(ValueError, match="can't be used as a path or URL"):
            use(given)
    for arguments in (["inspect", str(url)], ["export", str(SAMPLE), file]):
        assert main(arguments) == 2 and "can't be used as a path or URL" in capsys.readouterr().err


def use_trainer_options(home):
    train(f"file://{home}/ours", steps=2)
    train(None, steps=2, callbacks=[DiLoCoCheckpoint()], default_root_dir=f"file://{home}/root")
    train(None, steps=2, callbacks=[ModelCheckpoint()], default_root_dir=f"file://{home}/stock")
    trainer = make_trainer(ROUNDS, max_steps=4, limit_val_batches=0)
    trainer.fit(Regressor(), ckpt_path=f"file://{home}/ours/last.ckpt")
    trainer.save_checkpoint(f"file://{home}/by hand/a.ckpt")
    first_step = train(None, steps=5, ckpt_path="~/by hand/a.ckpt")[1]
    for refused in [
        partial(train, None, callbacks=[ModelCheckpoint(f"file://{home}/run")]),
        partial(train, None, callbacks=[ModelCheckpoint(Path("s3://bucket/run"))]),
        partial(train, None, callbacks=[ModelCheckpoint()], default_root_dir=Path("s3://bucket/run")),
        partial(train, None, default_root_dir=f"{home} "),
        partial(train, None, ckpt_path=Path("s3://bucket/run/last.ckpt")),
        partial(trainer.save_checkpoint, Path("s3://bucket/run/last.ckpt")),
    ]:
        with pytest.raises(ValueError, match="can't be used as a path or URL"):
            refused()
    return first_step, [name for name in os.listdir() if not name.endswith((".log", ".result"))]


def test_the_trainers_options(home):
    assert run(use_trainer_options, 2, home) == [(4, [])] * 2
    folders = ("ours", "root/checkpoints", "stock/checkpoints", "by hand")
    assert [list(saves_in(home / name)) for name in folders] == [[2], [2], [2], [4]]


class NeedsAnAccount(MemoryFileSystem):
    """As Azure's does."""

    protocol = "account"

    def __init__(self, account_name, **options):
        super().__init__(**options)


def test_storage_options_reach_a_file_system_that_cannot_be_built_without():
    fsspec.register_implementation("account", NeedsAnAccount, clobber=True)
    callback = DiLoCoCheckpoint("account://container/run", storage_options={"account_name": "mine"})
    callback.to_yaml()
    assert NeedsAnAccount("mine").cat_file(f"{callback.dirpath}/best_k_models.yaml") == b"{}\n"
