"""A training loop of the user's own, with Accelerate's gathers and reductions."""

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from common import classifier, labelled_points, report

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(labelled_points(45), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for points, labels in loader:
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(points), labels)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

with torch.no_grad():
    outputs = torch.cat([accelerator.gather_for_metrics(model(points)) for points, _ in loader])
assert len(outputs) == 45
rank = accelerator.process_index
report(
    weights=accelerator.get_state_dict(model),
    outputs=outputs,
    loss=accelerator.reduce(loss.detach(), "mean"),
    padded=accelerator.gather(accelerator.pad_across_processes(torch.arange(2 + rank))),
    objects=[gather_object([{"rank": rank}]), broadcast_object_list([rank + 7])],
)
