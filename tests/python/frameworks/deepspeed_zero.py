"""Trains at each stage of ZeRO, with a checkpoint saved and loaded on the way."""

import deepspeed
import torch
from common import FOLDER, classifier, labelled_points, report


def start(stage):
    model = classifier()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 200},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, seed):
    points, labels = labelled_points(16 + seed + engine.global_rank)[:16]
    for batch in zip(points.split(4), labels.split(4), strict=True):
        engine.backward(torch.nn.functional.cross_entropy(engine(batch[0]), batch[1]))
        engine.step()


outputs = {}
for stage in (1, 2, 3):
    train(engine := start(stage), 0)
    engine.save_checkpoint(FOLDER / f"stage{stage}")
    engine = start(stage)
    assert engine.load_checkpoint(FOLDER / f"stage{stage}")[0]
    train(engine, 2)
    with torch.no_grad():
        outputs[stage] = engine(labelled_points(5)[:][0])
report(outputs=outputs)
