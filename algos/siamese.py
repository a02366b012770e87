# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "tyro>=1.0.1", "numpy>=2.0", "pillow>=10.1"]
# ///
"""Siamese networks (Bromley et al. 1993; Hadsell, Chopra and LeCun 2006; Koch et al. 2015).

Two inputs pass through one encoder, and the distance D between their embeddings says how alike they
are. What is learned is a comparison, so it carries over to classes that training never saw. A
pseudo-Siamese network has two encoders that share nothing, for two kinds of input. With same = 1
for a pair that matches, and an anchor a, its positive p and negatives n:

    contrastive  same · D² + (1 − same) · max(0, margin − D)², with no factor ½
    triplet      max(0, D(a, p) − D(a, n) + margin)
    nce          −log [e(a, p) / (e(a, p) + Σ_n e(a, n))], with e = exp(−D² / 2T)

Departures from the papers: embeddings have unit length; a batch is embedded once, and examples from
its other pairs serve as negatives too; and triplets are averaged over those whose loss is not yet
zero, or the few hard ones would fade among the easy.

Try it: python siamese.py
"""

import copy
import hashlib
import io
import json
import linecache
import math
import os
import re
import signal
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex
from shlex import quote
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

Logs = dict[str, Tensor]


@dataclass
class Args:
    """Train an encoder, then evaluate it. To continue or evaluate a run, give its --run-dir."""

    # The task
    data: Path | None = None  # a folder of class folders, or an .npz; by default, generated glyphs
    test_data: Path | None = None  # the same, for testing; by default a part of --data is held out
    branch: Literal["auto", "cnn", "rnn", "mlp"] = "auto"  # for images, sequences or vectors in x
    pseudo: bool = False  # two encoders that share nothing; the second reads x2, if there is one
    image_size: int = 32  # images are resized to squares of this side
    validation: float = 0.1  # the share of --data that chooses the threshold
    false_accepts: float = 0.0  # aim to accept this share of differing pairs; 0 seeks accuracy
    ways: int = 20  # candidates in a one-shot trial, if there are that many classes
    seed: int = 1  # seeds the split, the weights and the batches
    steps: int = 600  # updates

    # The algorithm
    loss: Literal["contrastive", "triplet", "nce"] = "contrastive"  # nce is the N-way softmax
    margin: float = 1.0  # of the contrastive loss; distances lie in [0, 2]
    triplet_margin: float = 0.2  # of the triplet loss
    temperature: float = 0.1  # T, of the N-way softmax
    lr: float = 3e-3  # peak learning rate; it rises briefly, then falls to zero
    weight_decay: float = 0.05  # AdamW's
    batch_size: int = 64  # pairs per update
    hidden: int = 32  # channels of the CNN's first layer; the RNN and MLP are four times as wide
    embedding_size: int = 128  # numbers per embedding
    noise: float = 0.5  # added to vectors and sequences in training, in standard deviations
    distortion: float = 1.0  # strength of the random warping of images; 0 is none
    symmetries: Literal[1, 4, 8] = 1  # for characters: 4 makes new classes by turns, 8 mirrors too
    siblings: bool = False  # batch the classes of one parent folder together: harder pairs

    # The run
    run_dir: Path | None = None  # by default, a new folder under runs/
    compare: tuple[Path, Path] | None = None  # only compare two images or .npy files, by --run-dir
    init_from: Path | None = None  # start from the encoders of this run folder
    checkpoint_every: int = 500  # steps between checkpoints
    device: str = "auto"  # auto, cpu, cuda, cuda:1
    threads: int = 1  # CPU threads; more are faster for images, if the cores are free
    bf16: bool = False  # train a CNN or an MLP in bfloat16, if the hardware has it
    compile: bool = False  # faster updates after a warm-up; needs a C++ compiler
    cuda_graph: bool = False  # --compile, replayed as a CUDA graph; not yet run on a GPU
    tensorboard: bool = False  # also log for TensorBoard; needs tensorboard


def cnn(shape: list[int], args: Args) -> nn.Module:
    """For images (batch, channels, side, side)."""
    width = args.hidden
    layers = [nn.Conv2d(shape[0], width, 5, 2, 2, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
    for n_in, n_out, pool in (1, 2, True), (2, 2, False), (2, 4, True), (4, 4, True):
        layers.append(nn.Conv2d(n_in * width, n_out * width, 3, padding=1, bias=False))
        if pool:  # before the batch norm, which then costs a quarter
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [nn.BatchNorm2d(n_out * width), nn.ReLU(True)]
    features = 4 * width * math.ceil(shape[-1] / 16) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, args.embedding_size))


def mlp(shape: list[int], args: Args) -> nn.Module:
    """For vectors (batch, features)."""
    width = 4 * args.hidden
    return nn.Sequential(
        nn.Linear(shape[0], width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, args.embedding_size),
    )


class RNN(nn.Module):
    """For sequences (batch, time, features), padded at the end with NaN: a GRU's mean output."""

    def __init__(self, shape: list[int], args: Args) -> None:
        super().__init__()
        self.gru = nn.GRU(shape[0], 4 * args.hidden, batch_first=True)
        self.head = nn.Linear(4 * args.hidden, args.embedding_size)

    def forward(self, x: Tensor) -> Tensor:
        real = ~x[..., :1].isnan()
        outputs, _ = self.gru(x.nan_to_num())
        return self.head((outputs * real).sum(1) / real.sum(1))


class Encoder(nn.Module):
    """One branch: standardise the input, apply a network, and scale the result to unit length."""

    def __init__(self, branch: str, shape: list[int], args: Args) -> None:
        super().__init__()
        self.args = args
        self.net = (cnn if branch == "cnn" else RNN if branch == "rnn" else mlp)(shape, args)
        size = [shape[0], 1, 1] if branch == "cnn" else shape
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std
        if self.training and self.args.noise and x.ndim < 4:  # images are warped instead
            x = x + self.args.noise * torch.randn_like(x)
        if self.args.symmetries > 1 and not self.training:  # four opinions beat one
            turns = [F.normalize(self.net(x.rot90(k, (2, 3)))) for k in range(4)]
            return torch.cat(turns, dim=1) / 2
        return F.normalize(self.net(x).float())


def distances(z: Tensor) -> Tensor:
    """D between all rows of unit length. The floor keeps the gradient finite at D = 0."""
    return (2 - 2 * z @ z.T).clamp(min=1e-8).sqrt()


def contrastive(distance: Tensor, same: Tensor, different: Tensor, margin: float) -> Tensor:
    """Hadsell et al.: pull matching pairs together, and push the others out to the margin."""
    pull = same * distance.square()
    push = different * (margin - distance).relu().square()
    return (pull + push).sum() / (same | different).sum()


def triplet(positive: Tensor, distance: Tensor, different: Tensor, margin: float) -> Tensor:
    """Each anchor's negatives should be a margin farther away than its positive."""
    hinge = different * (positive - distance + margin).relu()
    return hinge.sum() / (hinge > 0).sum().clamp(min=1)


def nce(positive: Tensor, distance: Tensor, different: Tensor, temperature: float) -> Tensor:
    """Each anchor should pick its positive from among all its negatives."""
    logits = -torch.cat([positive, distance], dim=1).square() / (2 * temperature)
    candidates = F.pad(different, (1, 0), value=True)
    return -logits.where(candidates, -math.inf).log_softmax(1)[:, 0].mean()


def schedule(step: int, steps: int) -> float:
    """The share of --lr: it rises for 5% of the run, then falls to zero."""
    progress = (step + 0.5) / steps
    return min(progress / 0.05, abs(1 - progress) / 0.95)


class Agent(nn.Module):
    def __init__(self, encoders: nn.ModuleList, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoders = encoders  # one, or two if pseudo-Siamese
        self.optimizer = torch.optim.AdamW(
            encoders.parameters(), args.lr, weight_decay=args.weight_decay, fused=True
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: schedule(step, args.steps)
        )

    def embed(self, left: Tensor, right: Tensor) -> Tensor:
        if self.args.pseudo:
            return torch.cat([self.encoders[0](left), self.encoders[1](right)])
        return self.encoders[0](torch.cat([left, right]))

    def loss(self, left: Tensor, right: Tensor, same: Tensor, different: Tensor) -> Tensor:
        """left[i] goes with right[i]. The masks relate all examples of the batch, left first."""
        distance = distances(self.embed(left, right))
        if self.args.loss == "contrastive":
            return contrastive(distance, same, different, self.args.margin)
        to_partner = distance.roll(len(left), dims=1).diag()
        # A pair that is listed as different has no positive: the batch's mean stands in.
        matches = same.any(1)
        typical = (to_partner * matches).sum() / matches.sum()
        positive = to_partner.where(matches, typical)[:, None]
        if self.args.loss == "triplet":
            return triplet(positive, distance, different, self.args.triplet_margin)
        return nce(positive, distance, different, self.args.temperature)

    def update(self, left: Tensor, right: Tensor, same: Tensor, different: Tensor) -> Logs:
        loss = self.loss(left, right, same, different)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss.detach()}


@dataclass
class Data:
    """Rows with a class each; or pairs, marked same or different; or partners, which all match."""

    form: str  # "classes", "pairs" or "partners"
    views: list[Tensor]  # x, and x2 if there is one
    ids: Tensor  # (rows, 2): fingerprints of x and x2, equal for equal examples
    labels: Tensor  # (rows, 2): their classes. In a list, examples that matches join are a class
    same: Tensor  # (rows,): whether x and x2 match
    names: Tensor  # (rows,): a fingerprint of the class's name
    folders: Tensor  # (rows,): the number of the folder that holds the class

    def __post_init__(self) -> None:
        """Sort the rows into groups to draw from: the classes, or differing and matching pairs."""
        keys = self.same if self.form == "pairs" else self.labels[:, 0]
        _, self.groups, self.counts = keys.unique(return_inverse=True, return_counts=True)
        self.order = self.groups.argsort(stable=True)
        self.starts = self.counts.cumsum(0) - self.counts

    def part(self, rows: Tensor) -> "Data":
        columns = self.ids, self.labels, self.same, self.names, self.folders
        return Data(self.form, [x[rows] for x in self.views], *(x[rows] for x in columns))

    def draw(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """A pair from each of these groups: the row of its x, and the row of its x2."""
        counts = self.counts[groups]
        i, j = torch.randint(2**62, (2, *groups.shape))
        other = i + 1 + j % (counts - 1).clamp(min=1)  # unless the class has only one example
        j = other if self.form == "classes" else i
        starts = self.starts[groups]
        return self.order[starts + i % counts], self.order[starts + j % counts]


def choose_classes(data: Data, args: Args) -> Tensor:
    """Distinct classes, as far as there are enough. Each symmetry of a class counts as another."""
    folders = data.folders[data.order[data.starts]]
    quarters = 4 * folders + torch.randint_like(folders, 4)  # of each folder, at random
    together = quarters if args.siblings else torch.arange(len(quarters))
    keys = torch.rand(int(together.max()) + 1, args.symmetries, dtype=torch.float64)
    keys = keys[together].flatten()
    chosen = (keys + 1e-9 * torch.rand_like(keys)).topk(min(args.batch_size, len(keys))).indices
    return chosen[torch.arange(args.batch_size) % len(chosen)]


def draw_batch(data: Data, args: Args, device: str) -> list[Tensor]:
    """Pairs of augmented examples, and masks of which two in the batch match and which differ."""
    if data.form == "pairs":  # as many that match as that differ
        groups = torch.arange(args.batch_size) % 2
        symmetry = torch.randint_like(groups, args.symmetries)
    else:
        chosen = choose_classes(data, args)
        groups, symmetry = chosen // args.symmetries, chosen % args.symmetries
    i, j = data.draw(groups)
    left = augment(data.views[0][i].to(device).float(), symmetry, args.distortion)
    right = augment(data.views[-1][j].to(device).float(), symmetry, args.distortion)

    labels = torch.cat([data.labels[i, 0], data.labels[j, 1]]) * 8 + symmetry.repeat(2)
    different = labels[:, None] != labels
    itself = torch.eye(len(labels), dtype=torch.bool)
    same = ~different & ~itself
    if data.form == "pairs":  # the list has the last word: a chain of matches may not match
        listed = itself.roll(args.batch_size, dims=1)
        same = listed & data.same[i].repeat(2)
        # Each example keeps about 8 negatives from other rows. More would drown the listed one.
        different &= torch.rand(different.shape) < 4 / args.batch_size
        different |= listed & ~same
    return [left, right, same.to(device), different.to(device)]


def augment(x: Tensor, symmetry: Tensor, strength: float) -> Tensor:
    """Turn and mirror each image as its symmetry says, then add a random affine map and bends."""
    if x.ndim < 4:  # not images
        return x
    angle = symmetry * math.pi / 2 + strength * 0.1 * torch.randn(len(x))
    cos, sin = angle.cos(), angle.sin()
    mirror = 1 - 2 * (symmetry // 4)
    affine = F.pad(torch.stack([cos * mirror, -sin, sin * mirror, cos], 1).view(-1, 2, 2), (0, 1))
    affine += strength * 0.08 * torch.randn_like(affine)
    grid = F.affine_grid(affine.to(x.device), list(x.shape), align_corners=False)
    bends = strength * 0.05 * torch.randn(len(x), 2, 4, 4, device=x.device)
    grid += F.interpolate(bends, x.shape[2:], mode="bilinear", align_corners=True).movedim(1, -1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def train(args: Args) -> dict:
    """Train until done, then score on data that shaped neither the encoder nor the threshold."""
    with open_run(args) as run:  # however this block ends, the run is saved
        task = Task(args, run)
        encoders = make_encoders(task.inputs, args)
        for encoder, x in zip(encoders, task.training.views, strict=False):
            standardise(encoder, x)
        untrained = copy.deepcopy(encoders).to(run.device)
        agent = Agent(encoders.to(run.device), args)
        run.start(agent, task)  # a used folder restores the agent

        while run.step < args.steps:
            losses = agent.update(*draw_batch(task.training, args, run.device))
            run.step += 1
            run.end_step(losses)
        return run.finish(evaluate(encoders, untrained, task, args, run.device))


# ======== The algorithm ends here. Below: splits, scores, reading data and the run folder. ========

TRIALS = 4_000
MAX_EXAMPLES = 5_000_000
MAX_BYTES = 32e9
ARRAYS = {"x", "x2", "y", "same", "lengths", "lengths2"}
SHAPES = {
    2: "vectors of {1} features",
    3: "sequences of {1} steps of {2} features",
    4: "images of {2} by {3} pixels in {1} channel(s)",
}
IMAGES = r"(?i)[^.].*\.(png|jpe?g|jfif|bmp|webp|p[bgpn]m|gif|tiff?|hei[cf]|avif)"


class Task:
    """Training, validation and test data, with no example in more than one of them."""

    def __init__(self, args: Args, run: "Run") -> None:
        data, self.inputs = read_data(args.data, args)
        images = all(x.ndim == 4 for x in data.views)
        require(images or args.symmetries == 1, "--symmetries is for images")
        if steps := max(x.shape[1] if x.ndim == 3 else 0 for x in data.views):
            # A GRU keeps much for each step. If memory is short, fail now and not after minutes.
            torch.empty(args.batch_size, steps, 96 * args.hidden, device=run.device)

        test_share = 0 if args.test_data else 0.2
        if run.trained:  # its split stands, whatever it is now tested on
            test_share = read_settings(run.dir)["test_share"]
        training, validation, *held_out = split(data, args.validation, test_share)
        require(held_out or args.test_data, "this run needs its --test-data")
        test = read_data(args.test_data, args, self.inputs)[0] if args.test_data else held_out[0]

        self.training = training
        self.seen = torch.cat([*seen_before(run), training.ids.flatten(), training.names]).unique()
        self.validation = unseen(validation, self.seen, "validation")
        self.test = unseen(test, torch.cat([self.seen, validation.ids.flatten()]), "test")
        self.aim = self.cautious(args.false_accepts) if args.false_accepts else 0
        crc = [zlib.crc32(x.numpy().tobytes()) for x in (*training.views, training.groups)]
        self.facts = dict(inputs=self.inputs, test_share=test_share, training_data_checksum=crc)

    def cautious(self, rate: float) -> float:
        """This share of false accepts, less its standard error. It takes ten to show a share."""
        sizes = self.validation.counts
        if not torch.isin(self.validation.names, self.seen).any():
            sizes = sizes.clamp(max=1)  # two unseen classes count as one pair, however large
        found = min(int(sizes.sum() ** 2 - sizes.square().sum()) // 2, 19 * TRIALS)
        if self.validation.form == "pairs":
            found = int(self.validation.counts[0])
        require(
            found * rate >= 10,
            f"--false-accepts {rate} needs {10 / rate:,.0f} differing pairs, but the validation "
            f"data has {found:,}: raise the rate or --validation, or add data",
        )
        return rate - math.sqrt(rate / found)


def seen_before(run: "Run") -> list:
    """Fingerprints of the examples and classes that the run's first weights have learned from."""
    source = run.dir if run.trained else run.args.init_from
    if not source:
        return []
    if holds(source, "seen.pt"):
        return [load(source, "seen.pt")]
    read_settings(source)  # refuses a folder that holds no run
    require(run.trained, f"{source} has no list of its examples: evaluate --run-dir {source} once")
    return []


def split(data: Data, validation: float, test: float) -> list[Data]:
    """Training, validation and, if it has a share, test data. Pairs across parts are left out."""
    shares = [validation, test] if test else [validation]
    least = 2 * len(shares) + 2
    total = (data.counts >= 2).sum()
    if data.form != "classes":  # examples that match stay together, unless they are too many
        sets = data.labels
        if sets.flatten().bincount().max() > sets.numel() / 10:
            sets = data.ids.unique(return_inverse=True)[1]
        total = sets.max() + 1
        rank = walk(sets, int(total))[sets]
    elif total >= 20 or (data.counts >= least).sum() < 2:  # shuffle the classes; singles go last
        keys = torch.rand(len(data.counts)) + (data.counts < 2)
        rank = keys.argsort().argsort()[data.groups, None]
    else:  # too few classes to hold any out: shuffle the examples of each
        keys = data.groups + torch.rand(len(data.groups), dtype=torch.float64)
        rank = (keys.argsort().argsort() - data.starts[data.groups])[:, None]
        total = data.counts[data.groups, None]
    require((total >= least).any(), "too few examples: it takes 2 classes of 6, or 6 classes of 2")
    parts = []
    for share in shares:
        size = (total >= least) * (share * total).long().clamp(min=2)
        parts.append(data.part(((rank >= 0) & (rank < size)).all(1)))
        rank = rank - size
    training = data.part((rank >= 0).all(1))
    require(len(training.counts) > 1, "too few matching and differing pairs are left to train on")
    return [training, *parts]


def unseen(data: Data, seen: Tensor, name: str) -> Data:
    """Leave out the rows that would flatter a score: those seen before, and repeats."""
    keep = torch.zeros_like(data.same)
    keep[np.unique(data.ids, axis=0, return_index=True)[1]] = True
    keep &= ~torch.isin(data.ids, seen).any(1)
    if data.form != "classes":
        keep &= data.ids[:, 0] != data.ids[:, 1]
    found = f"{int((~keep).sum()):,} of {len(keep):,} {name} rows repeat an example in use already"
    data = data.part(keep)
    enough = len(data.counts) > 1 and (data.form != "classes" or data.counts.max() > 1)
    require(enough, f"too few {name} examples to make a matching and a differing pair; {found}")
    if not keep.all():
        say(f"{found}, and are left out.")
    return data


def fingerprints(x: Any) -> Tensor:
    """A number for each example, from its content without the padding."""
    digests = [hashlib.sha256(row[row == row].tobytes()).digest()[:8] for row in np.asarray(x)]
    return torch.tensor(np.frombuffer(b"".join(digests), np.int64))


def linked(ids: Tensor, rows: Tensor) -> Tensor:
    """Number the sets of examples that these rows of pairs join, directly or through others."""
    examples, ends = ids.unique(return_inverse=True)
    sets = torch.arange(len(examples))
    while ((links := sets[ends[rows]])[:, 0] != links[:, 1]).any():
        sets.scatter_reduce_(0, links.amax(1), links.amin(1), "amin")  # each joins a lower one
        while (sets[sets] != sets).any():
            sets = sets[sets]
    return sets.unique(return_inverse=True)[1][ends]


def walk(pairs: Tensor, count: int) -> Tensor:
    """Each node's place on a depth-first walk along the pairs. A cut in that order parts few."""
    neighbours: list[list[int]] = [[] for _ in range(count)]
    for a, b in pairs[torch.randperm(len(pairs))].tolist():
        neighbours[a].append(b)
        neighbours[b].append(a)
    visited = {}
    stack = torch.randperm(count).tolist()
    while stack:
        if (node := stack.pop()) not in visited:
            visited[node] = True
            stack += neighbours[node]
    return torch.tensor(list(visited)).argsort()


def make_encoders(inputs: list[dict], args: Args) -> Any:
    encoders: Any = nn.ModuleList(Encoder(kind["branch"], kind["shape"], args) for kind in inputs)
    encoders.threshold = nn.Buffer(torch.tensor(-1.0))  # "same" up to this; set after training
    return encoders.to(memory_format=torch.channels_last)


def standardise(encoder: Encoder, x: Tensor) -> None:
    """Set the mean and deviation of each channel or feature, from a sample of the examples."""
    x = x[torch.randperm(len(x))[: 2 + 2**23 // x[0].numel()]].float()
    values = (x.movedim(1, -1) if x.ndim == 4 else x).reshape(-1, len(encoder.mean))
    std, mean = torch.std_mean(values[~values[:, 0].isnan()], dim=0, correction=0)
    encoder.mean.view(-1).copy_(mean)
    encoder.std.view(-1).copy_(std.where(std > 0, 1))


@torch.no_grad()
def embed_all(encoder: Callable, x: Tensor, device: str = "cpu") -> Tensor:
    return torch.cat([encoder(chunk.to(device).float()).cpu() for chunk in x.split(128)])


def measure(encoders: Any, data: Data, ways: int, device: str) -> tuple[Any, Any, dict]:
    """Distances of matching and of differing pairs; and, if there are classes, one-shot scores."""
    z = z2 = embed_all(encoders[0], data.views[0], device)
    if len(data.views) > 1:
        z2 = embed_all(encoders[-1], data.views[1], device)
    if data.form == "pairs":
        distance = (z - z2).norm(dim=1)
        return distance[data.same].numpy(), distance[~data.same].numpy(), {}

    count = len(data.counts)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the same trials for every encoder
        ring = torch.randperm(count)  # a trial's other classes are a stretch of this ring
        askable = (data.counts[ring] > 1) | (data.form == "partners")
        places = askable.nonzero()[torch.arange(TRIALS) % askable.sum()]  # each class in its turn
        ahead = torch.randint(count - 1, (TRIALS, 1)) + torch.arange(min(ways, count) - 1)
        others = (places + 1 + ahead % (count - 1)) % count
        queries, candidates = data.draw(ring[torch.cat([places, others], dim=1)])
    distances, hits = [], []
    for rows, columns in zip(queries[:, 0].split(100), candidates.split(100), strict=True):
        table = torch.cdist(z[rows], z2)
        distances.append(table.gather(1, columns))
        table[data.ids[rows, :1] == data.ids[:, 1]] = math.inf  # an example never finds itself
        hits.append(data.groups[table.argmin(1)] == data.groups[rows])
    same, different = np.hsplit(np.concatenate(distances), [1])

    accuracy = float((same < different).all(1).mean())
    n = min(TRIALS, float(askable.sum() ** 2 / (1 / data.counts[ring][askable]).sum()))
    centre = (n * accuracy + 2) / (n + 4)  # Agresti and Coull's 95% interval, for n examples
    scores = {
        "one_shot_accuracy": accuracy,
        "one_shot_interval": 1.96 * math.sqrt(centre * (1 - centre) / (n + 4)),
        "one_shot_ways": candidates.shape[1],
        "precision_at_1": float(np.concatenate(hits).mean()),
    }
    return same.flatten(), different.flatten(), scores


def accepted(distances: np.ndarray, thresholds: Any) -> Any:
    """The share of the distances that lie at or below each threshold."""
    return np.searchsorted(np.sort(distances), thresholds, "right") / len(distances)


def choose_threshold(same: np.ndarray, different: np.ndarray, false_accepts: float) -> float:
    """The distance with that share of false accepts; for 0, with the least sum of both errors."""
    if false_accepts:
        return float(np.quantile(different, false_accepts))
    values = np.union1d(same, different)
    best = (accepted(same, values) - accepted(different, values)).argmax()
    return float(values[best : best + 2].mean())


def score(encoders: Any, task: Task, args: Args, device: str, threshold: float = -1) -> dict:
    """Scores on the test data, at a threshold from the validation data unless one is given."""
    if threshold < 0:
        same, different, _ = measure(encoders, task.validation, 20, device)
        threshold = choose_threshold(same, different, task.aim)
    same, different, scores = measure(encoders, task.test, args.ways, device)
    false_accepts = float(accepted(different, threshold))
    false_rejects = float(1 - accepted(same, threshold))
    no_farther = accepted(same, different).mean()
    nearer = 1 - accepted(different, same).mean()
    return scores | {
        "roc_auc": float(no_farther + nearer) / 2,  # so that ties count half
        "false_accepts": false_accepts,
        "false_rejects": false_rejects,
        "pair_accuracy": 1 - (false_accepts + false_rejects) / 2,
        "threshold": threshold,
    }


def evaluate(encoders: Any, untrained: Any, task: Task, args: Args, device: str) -> dict:
    """Score the encoders and the baselines, set the threshold, and say what the scores mean."""
    result = score(encoders.eval(), task, args, device, float(encoders.threshold))
    encoders.threshold.fill_(result["threshold"])
    baselines = {"untrained": score(untrained.eval(), task, args, device)}
    if task.inputs[0] == task.inputs[-1]:
        mean, std = encoders[0].mean, encoders[0].std
        forms = [lambda x: ((x - mean) / std).nan_to_num().flatten(1)]
        if task.inputs[0]["branch"] == "rnn":  # sequences that do not line up: their mean frame
            forms.append(lambda x: ((x - mean) / std).nanmean(1))
        raw = [score([form], task, args, device) for form in forms]
        baselines["raw"] = max(raw, key=lambda scores: scores["roc_auc"])

    line = "ROC-AUC {roc_auc:.3f} | false accepts {false_accepts:.2%}, rejects {false_rejects:.2%}"
    if task.test.form != "pairs":
        line += " | {one_shot_ways}-way one-shot {one_shot_accuracy:.1%} ± {one_shot_interval:.1%}"
        line += " | precision at 1 {precision_at_1:.1%}"
    for name, scores in ({"trained": result} | baselines).items():
        say(f"{name:<10} {line.format(**scores)}")
    for name, scores in baselines.items():
        verdict = "beat" if result["roc_auc"] > scores["roc_auc"] else "did NOT beat"
        say(f"By ROC-AUC, training {verdict} the {name} baseline.")

    known = torch.isin(task.test.names.unique(), task.seen)
    if task.test.form != "classes" or task.training.form != "classes":
        say("The scores are of unseen examples. Pairs do not tell whether their classes are new.")
    elif known.any():
        say(f"The scores are NOT of unseen classes: training saw {known.sum()} of {len(known)}.")
    else:
        say(f"The scores are of {len(known):,} unseen classes.")
    unit = "classes" if task.validation.form == "classes" else "pairs"
    count = len(task.validation.counts if unit == "classes" else task.validation.same)
    say(f"The threshold, {result['threshold']:.4f}, was chosen on {count:,} {unit}.")
    return result | {f"threshold_{unit}": count} | baselines


def load_encoder(run_dir: str | Path) -> Callable[..., np.ndarray]:
    """Return embed(inputs, second=False): from examples, pictures or files, to unit vectors.

    Sequences come without padding. `second` picks the other encoder of a pseudo-Siamese run.
    """
    args = stored_args(run_dir)
    kinds = read_settings(run_dir)["inputs"]
    encoders = make_encoders(kinds, args).eval()
    encoders.load_state_dict(load(run_dir, "encoder.pt"))

    def embed(inputs: Any, second: bool = False) -> np.ndarray:
        is_list = hasattr(inputs, "__len__") and not isinstance(inputs, str)
        require(is_list and len(inputs), "embed takes a list of one or more examples")
        encoder, kind = encoders[-second], kinds[-second]
        rows = []
        for item in inputs.to_numpy() if hasattr(inputs, "to_numpy") else inputs:  # a DataFrame
            name = "an input"
            if isinstance(item, str | Path):
                name = str(item)
                item = read_file(Path(item), args.image_size)
            elif hasattr(item, "getexif"):  # a Pillow image
                item = as_seen(item, args.image_size)
            rows.append(conform(np.asarray(item)[None], None, kind, name)[0])
        if kind["branch"] == "rnn":
            x = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=math.nan)
        else:
            x = torch.stack(rows)
        top = x.abs().max()
        usual = (encoder.mean.abs() + encoder.std).mean()
        too_small = 0 < top <= 1 and usual > 30
        too_large = x.ndim == 4 and top > 100 and usual < 2
        cause = f"the inputs reach {top:.3g}, but training saw about {usual:.3g}: scale them alike"
        require(kind.get("uint8") or not (too_small or too_large), cause)
        return embed_all(encoder, x).numpy()

    return embed


def compare(run_dir: Any, a: Path, b: Path) -> None:
    require(run_dir, "--compare needs the --run-dir of a trained run")
    embed = load_encoder(run_dir)
    threshold = float(load(run_dir, "encoder.pt")["threshold"])
    require(threshold >= 0, f"{run_dir} has no threshold yet: finish training first")
    distance = np.linalg.norm(embed([a]) - embed([b], second=True))
    verdict = "same" if distance <= threshold else "different"
    print(f"distance {distance:.4f} | threshold {threshold:.4f} | {verdict}")


def read_data(path: Path | None, args: Args, kinds: Any = None) -> tuple[Data, list[dict]]:
    """Read a data set, and say what each encoder takes. Test data gets the kinds of training."""
    arrays = read_arrays(Path(path).expanduser(), args.image_size) if path else glyphs()
    form = form_of(arrays, path, args.pseudo)
    x, lengths = arrays["x"], arrays.get("lengths")
    x2, lengths2 = (arrays["x2"], arrays.get("lengths2")) if "x2" in arrays else (x, lengths)
    if not kinds:
        kinds = [kind_of(x, lengths, args.branch, args.image_size)]
        if args.pseudo:
            kinds.append(kinds[0] if x2 is x else kind_of(x2, lengths2, "auto", args.image_size))
    require(x2 is not x or kinds[0] == kinds[-1], f"{path} needs an x2, like the training data")
    views = [conform(x, lengths, kinds[0], f"x in {path}")]
    if args.pseudo or x2 is not x:
        hint = "" if args.pseudo else " (another kind of input needs --pseudo)"
        views.append(conform(x2, lengths2, kinds[-1], f"x2 in {path}{hint}"))
    if kinds[0] == kinds[-1] and views[0].shape != views[-1].shape:  # sequences: pad them alike
        steps = max(view.shape[1] for view in views)
        views = [F.pad(view, (0, 0, 0, steps - view.shape[1]), value=math.nan) for view in views]

    ids = torch.stack([fingerprints(view) for view in views], dim=1).expand(-1, 2)
    same = torch.tensor(arrays.get("same", np.ones(len(x))) == 1)
    y = arrays["y"] if form == "classes" else np.full(len(x), "")  # a list names no classes
    classes, y = np.unique(y, return_inverse=True)
    labels = torch.tensor(y)[:, None].expand(-1, 2) if form == "classes" else linked(ids, same)
    texts = [str(name).removesuffix(".0") for name in classes]  # 7.0 is class 7
    names = torch.tensor([zlib.crc32(os.fsencode(text)) for text in texts])
    parents = [text.rpartition("/")[0] or f"/{text}" for text in texts]
    folders = torch.tensor(np.unique(parents, return_inverse=True)[1])
    shapes = " and ".join(SHAPES[view.ndim].format(*view.shape) for view in views)
    count = f"examples of {len(names):,} classes" if form == "classes" else "pairs"
    say(f"{path or 'Generated glyphs'}: {len(x):,} {count}; {shapes}")
    return Data(form, views, ids, labels, same, names[y], folders[y]), kinds


def form_of(arrays: dict, path: Path | None, pseudo: bool) -> str:
    """Check that the arrays agree, and tell from their names what they are. See `Data`."""
    named = "x" in arrays and ("x2" in arrays or ("y" in arrays and "same" not in arrays))
    require(named, f"{path} needs arrays named x and y (classes), or x, x2 and same (pairs)")
    x = arrays["x"]
    for name, array in arrays.items():
        if name in ("y", "same"):
            array = arrays[name] = array.squeeze()
            plain = array.ndim == 1 and (array == array).all()
            require(plain, f"{name} in {path} must hold one label per row, and no NaN")
        agree = array.ndim and array.shape[:1] == x.shape[:1]
        require(agree, f"x in {path} has shape {x.shape}, but {name} has {array.shape}")
    require(len(x) <= MAX_EXAMPLES, f"{path} is past the limit of {MAX_EXAMPLES:,} examples")
    if "same" in arrays:
        flags = set(arrays["same"].tolist())
        require(1 in flags and flags <= {0, 1}, f"same in {path} must be 1 for a match, else 0")
        return "pairs" if 0 in flags else "partners"
    classes = set(arrays["y"].tolist() if "y" in arrays else range(len(x)))
    remedy = "for pairs, save x=left, x2=right, same=flags"
    two_inputs = "x2" in arrays or (x.ndim > 2 and x.shape[1] == 2)
    flags_as_y = two_inputs and len(classes) == 2 and classes <= {-1, 0, 1}
    require(not flags_as_y, f"y in {path} looks like flags: {remedy}; for classes, use strings")
    if "x2" in arrays and len(classes) == len(x):
        return "partners"
    require(1 < len(classes) < len(x), f"{path} has too few classes of two examples or more")
    require(pseudo or "x2" not in arrays, f"{path} has x2 and y: {remedy}; for classes, --pseudo")
    return "classes"


def kind_of(x: np.ndarray, lengths: np.ndarray | None, branch: str, size: int) -> dict:
    """The encoder for these examples, and the shape that it takes."""
    if branch == "auto":
        branch = "rnn" if x.ndim == 3 or lengths is not None else "mlp"
        flat_image = x.ndim == 3 and (x.dtype == np.uint8 or x.shape[1] == x.shape[2])
        if lengths is None and (x.ndim == 4 or flat_image):
            branch = "cnn"
    if branch == "cnn":
        channels = channels_first(x).shape[1]
        return {"branch": branch, "shape": [channels, size, size], "uint8": x.dtype == np.uint8}
    return {"branch": branch, "shape": [math.prod(x.shape[2 if branch == "rnn" else 1 :])]}


def channels_first(x: np.ndarray) -> np.ndarray:
    require(x.ndim in (3, 4), f"an image has two or three axes, but these have shape {x.shape[1:]}")
    if x.ndim == 3:
        return x[:, None]
    return x if x.shape[1] < x.shape[3] else x.transpose(0, 3, 1, 2)


def conform(x: np.ndarray, lengths: np.ndarray | None, kind: dict, name: str) -> Tensor:
    """Check examples, and bring them into the form that an encoder of this kind takes."""
    require(x.dtype.kind in "biuf" and x.size, f"{name} must hold numbers, not {x.size} {x.dtype}")
    branch, (width, *sides) = kind["branch"], kind["shape"]
    if branch == "cnn":
        wanted = "uint8 pixels, 0 to 255" if kind["uint8"] else "arrays that were not uint8"
        alike = kind["uint8"] == (x.dtype == np.uint8)
        require(alike, f"{name} is {x.dtype}, but training saw {wanted}")
        x = channels_first(x)
    else:
        require(branch == "mlp" or x.ndim > 1, f"{name} needs an axis for time")
        x = x.reshape(*x.shape[: 2 if branch == "rnn" else 1], -1)
    out = torch.from_numpy(np.require(x, np.uint8 if kind.get("uint8") else np.float32, ["C", "W"]))
    padding = torch.tensor(False)
    if lengths is not None:
        steps = np.arange(1, x.shape[1] + 1)
        fits = branch == "rnn" and lengths.ndim == 1 and np.isin(lengths, steps).all()
        require(fits, f"the lengths of {name} must be 1 to {len(steps)}, and are for --branch rnn")
        padding = torch.tensor(steps > lengths[:, None])[..., None]
        out = out.masked_fill(padding, math.nan)
    require(kind.get("uint8") or (out.isfinite() | padding).all(), f"{name} holds NaN or infinity")
    if branch == "cnn" and list(out.shape[2:]) != sides:
        out = F.interpolate(out, sides, mode="bilinear", antialias=True)
    if branch == "cnn" and (out.shape[1], width) == (1, 3):
        out = out.expand(-1, 3, -1, -1)
    if branch == "cnn" and (out.shape[1], width) == (3, 1):  # grey, by Pillow's weights
        grey = (out * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
        out = grey.round().byte() if kind["uint8"] else grey
    found = out.shape[1 if branch == "cnn" else -1]
    require(found == width, f"{name} has {found} features or channels, but the encoder has {width}")
    return out


def read_arrays(path: Path, size: int) -> dict:
    require(path.exists(), f"{path} does not exist")
    if path.is_dir():
        return read_folder(path, size)
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            unpacked = sum(member.file_size for member in archive.infolist())
            require(unpacked <= MAX_BYTES, f"{path} is past the limit of {MAX_BYTES / 1e9:g} GB")
            unknown = set(file) - ARRAYS  # flags under another name must not pass for partners
            labelled = "y" in file or "same" in file
            require(labelled or not unknown, f"{path} has {unknown}: name labels y or same")
            return {name: file[name] for name in file if name in ARRAYS}
    except RunError:
        raise
    except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise RunError(
            f"{path} is neither a folder nor an .npz of numbers and strings ({error}). Save a CSV "
            "or DataFrame with np.savez(path, x=features.to_numpy(float), y=labels.to_numpy(str))"
        ) from error


def read_folder(root: Path, size: int) -> dict:
    paths: list[Path] = []
    visited = set(root.resolve().parents)  # links must not lead to any folder twice, or above it
    limit = int(min(MAX_EXAMPLES, MAX_BYTES / (3 * size**2)))
    for folder, below, files in os.walk(root, followlinks=True):
        if (place := Path(folder).resolve()) in visited:
            below.clear()
            continue
        visited.add(place)
        below[:] = sorted(name for name in below if not name.startswith((".", "__MACOSX")))
        paths += [Path(folder, name) for name in sorted(files) if re.fullmatch(IMAGES, name)]
        require(len(paths) <= limit, f"{root} is past the limit of {limit:,} images of this size")
    require(paths, f"{root} holds no images")
    require(paths[0].parent != root, f"{paths[0]} has no class: give each class its own folder")
    y = [path.parent.relative_to(root).as_posix() for path in paths]
    tops = sorted({name.partition("/")[0] for name in y if "/" in name})
    trains = [top for top in tops if re.fullmatch("(?i)train(ing)?", top)]
    tests = [top for top in tops if re.fullmatch("(?i)test(ing)?|val(id|idation)?|dev", top)]
    if trains and tests:
        command = f"--data {root / trains[0]} --test-data {root / tests[0]}"
        raise RunError(f"{root} is split already: give {command}")
    x = np.empty((len(paths), size, size, 3), np.uint8)
    for row, path in zip(x, paths, strict=True):
        row[:] = read_file(path, size)
    grey = all((row == row[..., :1]).all() for row in x)
    return {"x": x[..., 0] if grey else x, "y": np.array(y)}


def read_file(path: Path, size: int) -> np.ndarray:
    """An .npy array as it is, or an image as `as_seen` gives it."""
    require(
        not re.fullmatch(r"(?i)\.(hei[cf]|avif)", path.suffix), f"convert {path} to JPEG or PNG"
    )
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        from PIL import Image

        formats = ["PNG", "JPEG", "BMP", "WEBP", "PPM", "GIF", "TIFF"]
        with path.open("rb") as file:  # given a path, Pillow garbles some turned TIFFs
            image = Image.open(file, formats=formats)
            image.draft(None, (2 * size, 2 * size))  # a large JPEG is decoded at a smaller size
            return as_seen(image, size)
    except ModuleNotFoundError as error:
        raise RunError("reading images needs an extra: pip install pillow") from error
    except Exception as error:  # decoders raise many kinds, and seldom name the file
        raise RunError(f"cannot read {path}: {error}") from error


def as_seen(image: Any, size: int) -> np.ndarray:
    """The picture that a person sees, resized: uint8, with shape (size, size, 1 or 3)."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # more than 8 bits, which Pillow would clip
        values = np.asarray(image)
        require(
            image.mode != "F" and values.min() >= 0 and 2**12 <= values.max() < 2**16,
            f"its values, {values.min():g} to {values.max():g}, are of neither 8 nor 16 bits: "
            "scale the images to 8 bits, or save their arrays in an .npz",
        )
        image = Image.fromarray((values // 257).astype(np.uint8))
    if image.has_transparency_data:
        ink = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", ink.size, "white"), ink)
        if np.min(image) > 240:  # white on white
            image = Image.alpha_composite(Image.new("RGBA", ink.size, "black"), ink)
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    return np.atleast_3d(image.resize((size, size), Image.Resampling.BILINEAR))


def glyphs(classes: int = 600, examples: int = 12) -> dict:
    """Each class is three random Bézier curves, and each example a shaky drawing of them."""
    rng = np.random.default_rng(0)
    points = rng.uniform(-0.7, 0.7, (classes, 1, 9, 2))
    points = points + rng.normal(0, 0.05, (classes, examples, 9, 2))
    points = points @ rng.normal(np.eye(2), 0.12, (classes, examples, 2, 2))
    points += rng.normal(0, 0.1, (classes, examples, 1, 2))
    t = np.linspace(0, 1, 24)[:, None]
    curves = np.hstack([(1 - t) ** 2, 2 * t * (1 - t), t**2]) @ points.reshape(-1, 3, 3, 2)
    offsets = torch.tensor(curves).float().view(-1, 72, 2, 1) - torch.linspace(-1, 1, 32)
    ink = (-(offsets / 0.06).square()).exp()
    pictures = 255 * (ink[:, :, 0].mT @ ink[:, :, 1]).clamp(max=1)
    return {"x": pictures.byte().numpy(), "y": np.arange(classes).repeat(examples)}


SCRIPT = "siamese"
FORMAT = 2
TRAINED = "checkpoint.pt", "encoder.pt", "result.json"
NOT_NEGATIVE = {"seed", "threads", "weight_decay", "noise", "distortion", "false_accepts"}
POSITIVE = {
    "image_size", "validation", "steps", "margin", "triplet_margin", "temperature", "lr", "hidden",
    "embedding_size", "checkpoint_every",
}  # fmt: skip
OF_THE_PROCESS = {
    "run_dir", "checkpoint_every", "device", "threads", "bf16", "compile", "cuda_graph",
    "tensorboard",
}  # fmt: skip
OF_THE_SCORES = {"test_data", "ways", "false_accepts"}
MAY_CHANGE = {"steps", "data", *OF_THE_SCORES, *OF_THE_PROCESS}  # when a run is continued


class RunError(ValueError):
    """A problem that the user can fix. The command line shows it as one line."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def derive_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0] >> 1)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-") if hasattr(Args, name) else name


def accelerate(agent: Any, args: Args, device: str) -> None:
    """--bf16 and --compile. A GRU takes neither."""
    if any(isinstance(layer, nn.RNNBase) for layer in agent.modules()):
        return
    if device != "cpu":
        bf16 = args.bf16 and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        bf16 = args.bf16 and torch.cpu.get_capabilities().get("avx512_bf16", False)
    if bf16:
        agent.embed = torch.autocast(torch.device(device).type, torch.bfloat16)(agent.embed)
    if args.compile or args.cuda_graph:
        mode = "reduce-overhead" if args.cuda_graph else None
        agent.loss = torch.compile(agent.loss, dynamic=False, mode=mode)


def this_code() -> dict:
    """The name and checksum of this file, by which a report tells a copy from its original."""
    file = train.__code__.co_filename  # a notebook has no __file__
    checksum = zlib.crc32("".join(linecache.getlines(file)).encode())
    return {"file": Path(file).name, "code": f"{checksum:08x}"}


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError:  # a closed pipe or terminal does not stop training
        sys.stdout = io.StringIO()


@contextmanager
def writing(path: Path) -> Iterator:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, content: Any) -> None:
    """Replace a file so that a crash or a full disk leaves the old one whole."""
    draft = Path(f"{path}.tmp")
    with writing(path):
        try:
            with draft.open("wb") as file:
                if path.suffix == ".pt":
                    torch.save(content, file)
                else:
                    file.write(content.encode())
                file.flush()
                os.fsync(file)
            draft.replace(path)
        except RuntimeError as error:  # torch.save puts its own error over the cause
            raise error.__context__ or error from None
        finally:
            draft.unlink(missing_ok=True)


def load(run_dir: str | Path, name: str) -> dict:
    path = Path(run_dir, name).expanduser()
    require(path.exists(), f"{path} is missing")
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return torch.load(path, "cpu", weights_only=True, mmap=name == "checkpoint.pt")


def holds(run_dir: Path, *names: str) -> bool:
    return any(Path(run_dir, name).expanduser().exists() for name in names)


def read_settings(run_dir: str | Path) -> dict:
    """A setting that the run lacks takes its default."""
    stored = load(run_dir, "args.json")
    script = stored.get("script")
    require(script == SCRIPT, f"{run_dir} holds a run with script {script}, not {SCRIPT}")
    require(stored["format"] <= FORMAT, f"{run_dir} has the format of a later release")
    return as_json(vars(Args())) | {"test_share": 0 if stored["test_data"] else 0.2} | stored


def as_json(settings: dict) -> dict:
    return json.loads(json.dumps(settings, default=str))


def stored_args(run_dir: str | Path) -> Args:
    stored = read_settings(run_dir)
    for name in "data", "test_data", "init_from":
        stored[name] = stored[name] and Path(stored[name])
    return Args(**{name: stored[name] for name in vars(Args())})


def check_settings(run_dir: str | Path, settings: dict) -> None:
    stored = read_settings(run_dir)
    for name, value in settings.items():
        same = name in MAY_CHANGE or stored[name] == value
        require(same, f"{run_dir} holds a run with {flag(name)} {stored[name]}, not {value}")


def upgrade(state: dict, agent: Agent) -> None:
    """Format 1 kept Adam's moments in the agent, and had no scheduler."""
    old, step = state["agent"], state["step"]
    state["agent"] = {name: old[name] for name in agent.state_dict()}
    state["scheduler"] = agent.scheduler.state_dict() | {"last_epoch": step}
    adam = state["optimizer"] = agent.optimizer.state_dict()
    adam["param_groups"][0]["lr"] = agent.args.lr * schedule(step, agent.args.steps)
    moments = [old[name] for name in old if name.startswith("adam.moments")]
    for index, (m, v) in enumerate(zip(moments, moments[len(moments) // 2 :], strict=False)):
        adam["state"][index] = {"step": old["adam.t"].clone(), "exp_avg": m, "exp_avg_sq": v}


@contextmanager
def open_run(args: Args) -> Iterator["Run"]:
    """However the block ends, the run is saved, and the process is left as it was."""
    for name, value in vars(args).items():
        require(name not in NOT_NEGATIVE or value >= 0, flag(name) + " must be 0 or more")
        require(name not in POSITIVE or value > 0, flag(name) + " must be above 0")
    require(min(args.batch_size, args.ways) > 1, "--batch-size and --ways must be 2 or more")
    require(args.validation <= 0.5, "--validation must be 0.5 or less")
    require(args.false_accepts < 1, "--false-accepts is a share: for 1%, give 0.01")
    require(not args.tensorboard or find_spec("tensorboard"), "first pip install tensorboard")
    with torch.random.fork_rng(devices=[]), Run(args) as run:
        torch.manual_seed(derive_seed(args.seed))
        run.tune_cpu()
        run.on_signals(run.stop)
        try:
            yield run
        finally:
            run.on_signals(signal.SIG_IGN)
            run.save()
            if 0 < run.step < args.steps:
                say("Saved. To go on, give --run-dir " + quote(str(run.dir)))


class Run(ExitStack):
    """The run folder: settings, metrics and checkpoints. Opening a used one continues its run."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        stamp = time.strftime("%Y%m%d-%H%M%S-") + token_hex(3)
        self.dir = Path(args.run_dir or f"runs/data__{SCRIPT}__{args.seed}__{stamp}").expanduser()
        self.trained = holds(self.dir, *TRAINED)
        if holds(self.dir, "args.json", "metrics.csv", "seen.pt"):
            read_settings(self.dir)  # refuses files that are not ours
        self.args = args
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        devices = ["cuda", *gpus, "cpu"] if torch.cuda.is_available() else ["cpu"]
        self.device = devices[0] if args.device == "auto" else args.device
        require(self.device in devices, f"--device must be one of {devices}")
        require(self.device != "cpu" or not args.cuda_graph, "--cuda-graph needs a GPU")
        self.step = self.saved_step = 0
        self.seconds = self.shown = 0.0
        self.signalled = 0

    def stop(self, number: int, frame: Any = None) -> None:
        self.signalled = number  # compiled code may swallow the exit, so end_step repeats it
        if not isinstance(sys.exception(), SystemExit):  # unless it is stopping already
            sys.exit(128 + number)

    def on_signals(self, handler: Any) -> None:
        """Handle Ctrl-C, SIGTERM and, except under nohup, SIGHUP."""
        with suppress(ValueError, AttributeError):  # not the main thread; no SIGHUP on Windows
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, handler))
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                self.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, handler))

    def tune_cpu(self) -> None:
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self.args.threads or torch.get_num_threads())
        self.callback(torch.set_flush_denormal, False)
        torch.set_flush_denormal(True)
        torch.empty(30 << 20, dtype=torch.uint8)  # having freed this, glibc keeps memory for reuse

    def start(self, agent: Any, task: Task) -> None:
        """Take over the folder. The agent is restored from it now, and saved to it later."""
        args = self.args
        self.agent = agent
        self.parts = {k: x for k, x in vars(agent).items() if hasattr(x, "state_dict")}
        self.parts["agent"] = agent
        settings = as_json(vars(args) | task.facts)
        if self.trained:
            check_settings(self.dir, settings)
        elif args.init_from:  # the networks alone: not the old data's scale, nor its threshold
            shapes = "hidden", "embedding_size", "inputs"
            check_settings(args.init_from, {name: settings[name] for name in shapes})
            weights = load(args.init_from, "encoder.pt")
            networks = {name: x for name, x in weights.items() if ".net." in name}
            agent.encoders.load_state_dict(networks, strict=False)
        self.lock()
        if self.trained:
            self.restore()
        say(f"Run folder {self.dir}, from step {self.step:,} of {args.steps:,}")
        if self.step < args.steps:
            self.begin(settings)
        write(self.dir / "seen.pt", task.seen)

    def lock(self) -> None:
        """The lock ends with the process, even on kill -9."""
        with writing(self.dir):
            self.dir.mkdir(parents=True, exist_ok=True)
            file = self.enter_context((self.dir / "lock").open("a"))
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (AttributeError, OSError) as error:  # Windows and some file systems have no locks
            require(not isinstance(error, BlockingIOError), f"another process is using {self.dir}")

    def restore(self) -> None:
        state = load(self.dir, "result.json") if holds(self.dir, "result.json") else {"steps": 0}
        if state["steps"] >= self.args.steps and holds(self.dir, "encoder.pt"):
            self.agent.encoders.load_state_dict(load(self.dir, "encoder.pt"))  # only to evaluate
            if self.args.false_accepts != stored_args(self.dir).false_accepts:
                self.agent.encoders.threshold.fill_(-1)
            state.update(step=state["steps"], seconds=state["train_seconds"])
        else:
            state = load(self.dir, "checkpoint.pt")
            if "format" not in state:
                upgrade(state, self.agent)
            for name in self.parts.keys() & state:  # copies, or Adam would keep the file mapped
                self.parts[name].load_state_dict(copy.deepcopy(state[name]))
            torch.cuda.manual_seed_all(derive_seed(self.args.seed, state["step"]))
            torch.set_rng_state(state["rng"].clone())
        self.step = self.saved_step = state["step"]
        self.seconds = self.shown = state["seconds"]

    def begin(self, settings: dict) -> None:
        """Prepare to train. What the folder holds from after its checkpoint is dropped."""
        versions = {name: version(name) for name in ("torch", "numpy", "tyro")}
        settings.update(script=SCRIPT, format=FORMAT, versions=versions, **this_code())
        write(self.dir / "args.json", json.dumps(settings, indent=2))
        (self.dir / "result.json").unlink(missing_ok=True)
        path = self.dir / "metrics.csv"
        rows = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
        rows = [row for row in rows if re.match(r"\d+\D", row)]  # a kill may have torn the last
        rows = [row for row in rows if int(re.split(r"\D", row)[0]) <= self.step]
        write(path, "\n".join(["step,name,value", *rows, ""]))
        self.metrics = self.enter_context(path.open("ab", buffering=0))
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = self.enter_context(SummaryWriter(self.dir, purge_step=self.step + 1))
        accelerate(self.agent, self.args, self.device)
        self.origin = time.perf_counter() - self.seconds

    def log(self, prefix: str, values: dict) -> None:
        for name, value in values.items():
            with writing(self.dir / "metrics.csv"):
                self.metrics.write(f"{self.step},{prefix}{name},{float(value):.7g}\n".encode())
            if self.args.tensorboard:
                self.board.add_scalar(prefix + name, value, self.step)

    def end_step(self, losses: Logs) -> None:
        """Log, save and show progress, each when it is time."""
        if self.signalled:
            self.stop(self.signalled)
        self.seconds = time.perf_counter() - self.origin
        speed = self.step / self.seconds
        if self.step % 10 == 0:
            require(losses["loss"].isfinite(), "the loss is NaN or infinite: training diverged")
            self.log("losses/", losses)
            self.log("charts/", {"SPS": speed})
        if self.step % self.args.checkpoint_every == 0 or self.step == self.args.steps:
            self.save()
        if self.seconds > self.shown + 5:
            left = (self.args.steps - self.step) / speed
            say(f"step {self.step:,} | loss {losses['loss']:.5g} | {left:,.0f} s left")
            self.shown = self.seconds

    def save(self) -> None:
        if self.step > self.saved_step:
            finite = all(weight.isfinite().all() for weight in self.agent.parameters())
            require(finite, "a weight is NaN or infinite: training diverged")
            state = {name: part.state_dict() for name, part in self.parts.items()}
            state.update(format=FORMAT, step=self.step, seconds=self.seconds)
            state["rng"] = torch.get_rng_state()
            write(self.dir / "checkpoint.pt", state)
            self.save_encoders()
            self.saved_step = self.step

    def save_encoders(self) -> None:
        write(self.dir / "encoder.pt", copy.deepcopy(self.agent.encoders).cpu().state_dict())

    def finish(self, scores: dict) -> dict:
        """Put the threshold and the scores on record, with the settings that gave them."""
        result = {"steps": self.step, "updates": self.step, **scores, "train_seconds": self.seconds}
        scored_with = as_json({name: getattr(self.args, name) for name in OF_THE_SCORES})
        self.on_signals(signal.SIG_IGN)  # so that these three files agree
        self.save_encoders()
        write(self.dir / "result.json", json.dumps(result, indent=2))
        write(self.dir / "args.json", json.dumps(read_settings(self.dir) | scored_with, indent=2))
        return result


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        args = tyro.cli(Args)
        if args.compare:
            return compare(args.run_dir, *args.compare)
        if args.run_dir and holds(args.run_dir, *TRAINED):
            free = {name: getattr(args, name) for name in OF_THE_PROCESS}
            args = tyro.cli(Args, default=replace(stored_args(args.run_dir), **free))
        train(args)
    except (RunError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        if "to allocate" in cause:
            cause = f"too little memory: lower --batch-size, or shrink the examples. {cause}"
        elif "InvalidCxxCompiler" in cause:
            cause = "--compile needs a C++ compiler: install g++"
        elif not isinstance(error, RunError):
            raise
        sys.exit(f"error: {cause}")


if __name__ == "__main__":
    main()
