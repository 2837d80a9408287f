"""Fits with DDP, validates with metrics that the ranks share, and resumes."""

import lightning
import torch
from common import FOLDER, classifier, labelled_points, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = classifier()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(epochs, checkpoint):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=epochs,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
    )
    loaders = [torch.utils.data.DataLoader(labelled_points(n), batch_size=4) for n in (40, 16)]
    trainer.fit(Module(), *loaders, ckpt_path=checkpoint)
    return trainer


fit(1, None).save_checkpoint(FOLDER / "first.ckpt")
resumed = fit(2, FOLDER / "first.ckpt")
assert resumed.global_step == 10
report(weights=resumed.lightning_module.state_dict(), loss=resumed.callback_metrics["loss"])
