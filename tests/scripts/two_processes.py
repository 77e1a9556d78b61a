"""Trains with the callback in each process of `torchrun`, and saves what that process saw."""

from unittest.mock import Mock

import torch
from transformers import Trainer

from hf_coreset import CoresetCallback
from hf_coreset.distributed import leave_process_group
from hf_coreset.recording import evaluation_passes
from tests.support import factories, oracle

data = factories.make_tensor_dataset()
snapshot_pass = evaluation_passes.compute_grand_and_el2n = Mock(wraps=evaluation_passes.compute_grand_and_el2n)
settings = {"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 10}

model = factories.make_resnet()
callback = CoresetCallback()
recorder = oracle.ReferenceRecorder(model, data[:]["pixel_values"], data[:]["label"])
trainer = Trainer(
    model, factories.make_training_arguments(**settings), train_dataset=data, callbacks=[callback, recorder]
)
trainer.train()
callback.save("run", data)

resumed_callback = CoresetCallback()
resumed = Trainer(
    factories.make_resnet(1),
    factories.make_training_arguments("resumed_callback", **settings),
    train_dataset=data,
    callbacks=[resumed_callback],
)
resumed.train("out/checkpoint-10")
results = {
    "logits": recorder.logits,
    "weights": recorder.weights,
    "fetched": sum(len(call.args[2]) for call in snapshot_pass.call_args_list),
}
results |= {"scored": callback.attach(data).to_dict(), "resumed": resumed_callback.attach(data).to_dict()}
results["soft_labels"] = callback.coreset(0.5, soft_labels=True)[:]["soft_label"].tolist()
torch.save(results, f"rank-{trainer.args.process_index}.pt")
leave_process_group()
