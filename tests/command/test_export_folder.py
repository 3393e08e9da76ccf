"""`export` to a folder that `from_pretrained` loads, for a full model and for an adapter."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_diloco import DiLoCoCheckpoint
from lightning_diloco.command.main import main
from tests.ranks import run
from tests.training import Regressor, make_trainer

TOKENS = torch.arange(64).reshape(8, 8) % 13


def base_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=13, n_positions=8, n_embd=8, n_layer=1, n_head=2))


class Tuner(L.LightningModule):
    def __init__(self, has_adapter):
        super().__init__()
        self.net = base_model()
        if has_adapter:
            import peft

            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], modules_to_save=["ln_f"])
            self.net = peft.get_peft_model(self.net, config)

    def training_step(self, tokens, batch_idx):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.03)


def train(folder, has_adapter):
    model = Tuner(has_adapter)
    make_trainer({"sync_every": 2}, max_steps=5, callbacks=[DiLoCoCheckpoint(folder)]).fit(model, DataLoader(TOKENS, 2))
    return model.net.eval()(TOKENS).logits.detach()


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full model", "adapter"])
def test_the_loaded_model_gives_the_trained_ones_outputs(tmp_path, capsys, has_adapter):
    import peft
    from transformers import AutoModelForCausalLM

    trained = run(train, 2, tmp_path / "saves", has_adapter)[0]
    export = ["export", str(tmp_path / "saves"), str(output := tmp_path / "model-1.5")]
    assert main(export) == 0
    if has_adapter:
        loaded = peft.PeftModel.from_pretrained(base_model(), output)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(output)
    assert torch.equal(loaded.eval()(TOKENS).logits, trained)
    assert not torch.allclose(base_model().eval()(TOKENS).logits, trained, atol=1e-2)
    assert main(export) == 2 and "--force" in capsys.readouterr().err
    assert main([*export, "--force"]) == 0


def train_another(folder):
    make_trainer(max_steps=2, callbacks=[DiLoCoCheckpoint(folder)]).fit(Regressor())


def test_a_model_of_another_kind_is_refused(tmp_path, capsys):
    run(train_another, 1, tmp_path / "saves")
    assert main(["export", str(tmp_path / "saves"), str(tmp_path / "model")]) == 2
    assert "no Hugging Face model" in capsys.readouterr().err and not (tmp_path / "model").exists()
