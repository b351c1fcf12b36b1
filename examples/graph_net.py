"""A graph net tells rings from trees, with PyTorch Geometric's loader and scikit-learn's AUC."""

import random

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_mean_pool
from torch_geometric.utils import to_undirected

import treadle


def graph(has_ring):
    """A random tree, and perhaps one more edge. The nodes' features say nothing."""
    nodes = random.randint(6, 14)
    edges = [(node, random.randrange(node)) for node in range(1, nodes)]
    absent = [(a, b) for a in range(nodes) for b in range(a) if (a, b) not in edges]
    edges += random.sample(absent, has_ring)
    return Data(x=torch.ones(nodes, 1), edge_index=to_undirected(torch.tensor(edges).T), y=torch.tensor([has_ring]))


class Net(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layers, self.head = nn.ModuleList([GraphConv(1, width), GraphConv(width, width)]), nn.Linear(width, 1)

    def forward(self, graphs):
        features = graphs.x
        for layer in self.layers:
            features = layer(features, graphs.edge_index).relu()
        return self.head(global_mean_pool(features, graphs.batch))[:, 0]


def loss(model, graphs):
    """Treadle counts a batch's graphs, not its nodes or edges, and micro-batches split it between graphs."""
    logits = model(graphs)
    return {
        "loss": F.binary_cross_entropy_with_logits(logits, graphs.y.float()),
        "auc": treadle.Collect(graphs.y, logits, then=roc_auc_score),
    }


random.seed(0)
torch.manual_seed(0)
dataset, model = [graph(index % 2) for index in range(500)], Net()
run = treadle.fit(
    model,
    loss,
    DataLoader(dataset[:400], batch_size=32, shuffle=True),
    valid=DataLoader(dataset[400:], batch_size=32),
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    epochs=6,
    best="max:valid/auc",
    run="runs/graph_net",
)
