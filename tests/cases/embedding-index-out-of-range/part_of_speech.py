import torch
from torch import nn
from torch.utils.data import DataLoader


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embedding = nn.Embedding(17, 4)

    def forward(self, tags):
        return self.pos_embedding(tags)


torch.manual_seed(0)
tags = torch.randint(0, 17, (40, 6))
tags[12, 3] = 17
model = Tagger()
for batch in DataLoader(tags, batch_size=8):
    model(batch)
