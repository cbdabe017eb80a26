"""Decisions made by script, and a plain loop that follows one."""

from lightning.pytorch import Callback

from tests.support import numbered

# For `three_stages`: each is made once that many steps are done.
EVERY_KIND = {
    1: [("skip", 1)],
    2: [("set_mix", {"c": 0.5})],
    6: [("set_mix", {"a": [0.1, 0.6]})],
    7: [("skip", 1), ("set_mix", {"a": 0.5})],
    8: [("end_stage",)],
    9: [("set_mix", {"a": 0.7})],
}


def act(data, calls):
    for name, *arguments in calls:
        getattr(data, name)(*arguments)


class Script(Callback):
    """`calls[n]` take effect from step n. They are made during the step before, or as it ends."""

    def __init__(self, calls, during=False, rank=None):
        self.calls, self.during, self.rank = calls, during, rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.step = trainer.global_step
        if self.during and batch_idx % trainer.accumulate_grad_batches == 0:
            self.make(trainer, self.step + 1)

    def on_train_batch_end(self, trainer, *_):
        if not self.during and trainer.global_step > self.step:
            self.make(trainer, trainer.global_step)

    def make(self, trainer, step):
        if self.rank in (None, trainer.global_rank):
            act(trainer.datamodule, self.calls.get(step, ()))


def plain_steps(data, calls, state=None, step=0):
    """Each step's targets in a plain loop, with the loader after that step's decisions."""
    for epoch in range(state["epoch"] if state else 0, data.num_epochs):
        loader = data.train_dataloader(epoch=epoch)
        if state and state["epoch"] == epoch:
            loader.load_state_dict(state)
        for batch in loader:
            step += 1
            act(data, calls(step, loader) if callable(calls) else calls.get(step, ()))
            yield numbered.targets([batch]), loader
