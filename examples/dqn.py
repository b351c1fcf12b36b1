"""DQN crosses a frozen lake. A step plays one episode from a seed, so the environment itself need not be saved."""

import copy
import random
from collections import deque, namedtuple

import gymnasium
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import treadle

DISCOUNT, BATCH_SIZE, UPDATES = 0.9, 64, 2
Transition = namedtuple("Transition", ["position", "action", "reward", "following", "ended"])


def play(seed, exploring, device):
    position, _ = env.reset(seed=seed)
    ended = cut = False
    while not (ended or cut):
        greedy = model(torch.tensor(position, device=device)).argmax().item()
        action = random.randrange(4) if random.random() < exploring else greedy
        following, reward, ended, cut, _ = env.step(action)
        yield Transition(position, action, float(reward), following, ended)
        position = following


def loss(batch):
    with torch.no_grad():
        wanted = batch.reward.float() + DISCOUNT * target(batch.following).amax(1) * ~batch.ended
    return F.smooth_l1_loss(model(batch.position).gather(1, batch.action[:, None])[:, 0], wanted)


env = gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=20)
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(16, 32), nn.ReLU(), nn.Linear(32, 4))
target, replay = copy.deepcopy(model).requires_grad_(False), deque(maxlen=10_000)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
state = {"model": model, "target": target, "optimizer": optimizer, "replay": replay}

with treadle.Loop(state=state, steps=500, schedule=treadle.Cosine(), save=100, seed=0, run="runs/dqn") as loop:
    for step in loop:  # Treadle seeds `random` for each step
        episode = list(play(step.number, 1 - step.progress**2, loop.device))
        replay.extend(episode)
        for _ in range(UPDATES):
            batch = default_collate(random.choices(replay, k=BATCH_SIZE))
            step.log(step.update(optimizer, loss, Transition(*(field.to(loop.device) for field in batch))))
        step.log({"return": sum(transition.reward for transition in episode)})
        if step.number % 5 == 0:
            target.load_state_dict(model.state_dict())

    path = list(play(0, 0, loop.device))
    loop.record({"test/return": path[-1].reward, "test/moves": len(path)})
