"""Trains on a dataset with loader workers. As a script, it is interrupted, and then resumes."""

import signal
import subprocess
import sys

import torch

import treadle


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.randn(4) + index / 24


def train(run, interrupt_at=0, workers=0):
    def interrupt(step):
        if step.number == interrupt_at:
            subprocess.run([sys.executable, "-m", "treadle", "status", run], check=True)
            try:
                train(run)
            except treadle.UsageError as error:
                print(error)
            signal.raise_signal(signal.SIGINT)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    keywords = {"batch_size": 4, "epochs": 1, "seed": 0, "save": 2, "keep": 1, "device": "cpu", "quiet": True}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    keywords |= {"optimizer": optimizer, "workers": workers, "hooks": [interrupt], "run": run}
    return treadle.fit(model, lambda model, x: model(x).square().mean(), Noisy(), **keywords)


if __name__ == "__main__":
    try:
        train("run", interrupt_at=3, workers=1)
    except KeyboardInterrupt:
        run = treadle.open("run")
        print(run.status, "at", run.checkpoints[-1])
    train("run")
