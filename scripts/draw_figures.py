"""Draw the pictures in docs/figures: all of them, or those that the arguments name.

The mixed images, features, masks and label weights are featmix's own outputs. The first run
downloads two pretrained models from Hugging Face. After new runs in results/, redraw `table`.
"""

import argparse
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image, ImageDraw, ImageFont
from skimage import data, segmentation
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import featmix
from featmix.config.compose import composing
from featmix.files import CONF_DIR
from featmix.methods.attribute_mix.clustering import Clusters, load_vit
from featmix.methods.attribute_mix.masks import MiningSettings
from featmix.report import plots
from featmix.report.layout import lay_out
from featmix.report.reproduce import Reproduction
from featmix.report.table_file import find_table_file

FOLDER = Path(__file__).parents[1] / "docs" / "figures"
FONTS = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
# This side suits the ViT's 14-pixel patches, the ResNet's stem and PuzzleMix's grids.
SIDE = 280
# By its name in scikit-image, each photograph's square crop and its class in ImageNet.
PHOTOS = {
    "chelsea": ((95, 0, 395, 300), 285),
    "coffee": ((90, 0, 490, 400), 967),
    "astronaut": ((135, 25, 315, 205), 0),  # ImageNet has no such class.
}
PAIR = ("chelsea", "coffee")
SWAP = torch.tensor([1, 0])
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
INK, GREY, COLOUR_A, COLOUR_B = "#1f2328", "#59636e", "#0072b2", "#d55e00"
MARGIN, GAP = 16, 12
# In this channel of the ResNet's stem, both photographs are easy to recognise.
CHANNEL = 20

# Each method, and the random values that are fixed so that its effect is easy to see.
Example = tuple[featmix.Augmentation, dict[str, Any]]
BOX = [120, 270, 10, 170]
ON_PIXELS: dict[str, Example] = {
    "Mixup": (featmix.Mixup(), {"lam": 0.6}),
    "CutMix": (featmix.CutMix(), {"box": BOX}),
    "TransMix": (featmix.TransMix(), {"box": BOX}),
    "ResizeMix": (featmix.ResizeMix(), {"box": [140, 270, 10, 140]}),
    "FMix": (featmix.FMix(), {}),
    "Cutout": (featmix.Cutout(), {"boxes": [[125, 265, 20, 160]] * 2}),
    "SaliencyMix": (featmix.SaliencyMix(), {"reach": [-75, 75, -75, 75]}),
    "PuzzleMix": (featmix.PuzzleMix(), {"lam": 0.7, "grid": 4}),
    "SnapMix": (featmix.SnapMix(), {"box_a": [140, 270, 10, 140], "box_b": [5, 195, 45, 235]}),
    "Attribute Mix": (featmix.AttributeMix(erased=0), {"lam": [0.2] * 2, "slot": [0] * 2}),
}
ON_FEATURES: dict[str, Example] = {
    "MoEx": (featmix.MoEx(), {}),
    "Manifold Mixup": (featmix.ManifoldMixup(sites=["stem"]), {"lam": 0.6}),
    "MixStyle": (featmix.MixStyle(sites=["stem"]), {"lam": [[0.4] * 2]}),
    "EFDMix": (featmix.EFDMix(sites=["stem"]), {"lam": [[0.4] * 2]}),
    "Permuted AdaIN": (featmix.PermutedAdaIN(sites=["stem"]), {}),
    "DSU": (featmix.DSU(sites=["stem"]), {}),
    "DropBlock": (featmix.DropBlock(sites=["stem"], size=9), {}),
}


class Tile(NamedTuple):
    title: str
    pixels: Tensor  # (3, H, W), from 0 to 1
    label: Sequence[float] = ()  # the weights of A's class and B's
    caption: str = ""


@cache
def photos(names: tuple[str, ...] = PAIR, side: int = SIDE) -> Tensor:
    whole = {name: Image.fromarray(getattr(data, name)()) for name in names}
    crops = [whole[n].resize((side, side), Image.Resampling.LANCZOS, PHOTOS[n][0]) for n in names]
    return torch.from_numpy(np.array(crops)).movedim(-1, 1) / 255


@cache
def resnet() -> nn.Module:
    return featmix.create_backbone("resnet18.a1_in1k", 1000, pretrained=True).eval()


@cache
def vit(side: int) -> Any:
    return load_vit(MiningSettings(method="cluster", image_size=side))


@torch.no_grad()
def stem(images: Tensor) -> Tensor:
    return nn.Sequential(*list(resnet().children())[:4])((images - MEAN) / STD)


def heat(values: Tensor, scale: Tensor | None = None) -> Tensor:
    """Colour a map (H, W) by its own range, or by that of `scale`, less the extremes."""
    low, high = (values if scale is None else scale).quantile(torch.tensor([0.005, 0.995]))
    colours = matplotlib.colormaps["viridis"](((values - low) / (high - low)).detach().numpy())
    return torch.from_numpy(colours[..., :3]).movedim(-1, 0)


def channel(features: Tensor, side: int = SIDE) -> Tensor:
    """Colour one channel of each sample, on the scale of the pair's unmixed features."""
    scale = stem(photos(side=side))[:, CHANNEL]
    return torch.stack([heat(values, scale) for values in features[:, CHANNEL]])


@torch.no_grad()
def mine(names: tuple[str, ...], k: int) -> Tensor:
    """Find parts as `mining.method=cluster mining.foreground=all` does."""
    images = (photos(names, 224) - MEAN) / STD
    maps = vit(224).forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
    tokens = maps[0].movedim(1, -1).contiguous()
    return Clusters.fit(tokens, k, has_background=False).masks(tokens, SIDE)


def mix(title: str, example: Example, names: tuple[str, ...] = PAIR, side: int = SIDE) -> Tile:
    """Apply a method to A with B as its partner, and show the input or the stem's output."""
    method, fixed = example
    model = vit(SIDE) if isinstance(method, featmix.TransMix) else resnet()
    masks = mine(names, method.k) if isinstance(method, featmix.AttributeMix) else None
    images, classes = (photos(names, side) - MEAN) / STD, [PHOTOS[name][1] for name in names]
    net = featmix.Augmented(model, [method], num_classes=1000, seed=2)
    plan = net.draw((0,), images.shape, coin=True, perm=SWAP)
    plan.draws[method.method_name()] |= {key: torch.tensor(value) for key, value in fixed.items()}
    torch.manual_seed(0)  # DropBlock draws from torch's generator.
    seen: list[Tensor] = []
    with resnet().get_submodule("layer1").register_forward_pre_hook(lambda _, x: seen.extend(x)):
        result = net.run(images, torch.tensor(classes), plan, masks)
    pixels = channel(seen[-1], side) if title in ON_FEATURES else result.images * STD + MEAN
    # Attribute Mix has k targets a class, which are all equal here.
    label = result.targets[0, classes].reshape(2, -1).mean(1)
    return Tile(title, pixels[0].detach(), label.tolist())


def originals(pixels: Tensor, title: str = "Image {}") -> list[Tile]:
    return [Tile(title.format("A"), pixels[0], (1, 0)), Tile(title.format("B"), pixels[1], (0, 1))]


class Page:
    """A white page that is filled from the top down."""

    def __init__(self, width: int) -> None:
        self.image = Image.new("RGB", (width, 2 * width), "white")
        self.pen, self.y = ImageDraw.Draw(self.image), MARGIN

    def text(
        self, x: float, y: float, text: str, size: int, colour: str = INK, anchor: str = "la"
    ) -> None:
        """Text that starts with an asterisk is bold."""
        file = FONTS / ("DejaVuSans-Bold.ttf" if text.startswith("*") else "DejaVuSans.ttf")
        font = ImageFont.truetype(file, size)
        self.pen.text((x, y), text.removeprefix("*"), colour, font, anchor)

    def line(self, text: str, size: int, colour: str = INK) -> None:
        self.text(MARGIN, self.y, text, size, colour)
        self.y += size * 3 // 2

    def note(self, text: str, size: int) -> None:
        for line in textwrap.wrap(text, int(1.85 * (self.image.width - 2 * MARGIN) / size)):
            self.line(line, size, GREY)

    def row(self, tiles: Sequence[Tile], side: int, size: int) -> None:
        """Draw tiles side by side, with titles above them and labels or captions below."""
        top = self.y + size * 3 // 2
        for column, tile in enumerate(tiles):
            x, y = MARGIN + column * (side + GAP), top + side + 4
            self.text(x + side / 2, self.y, tile.title, size, anchor="ma")
            pixels = (tile.pixels.clamp(0, 1) * 255).round().byte().movedim(0, -1).numpy()
            how = Image.Resampling.LANCZOS if len(pixels) > side else Image.Resampling.NEAREST
            self.image.paste(Image.fromarray(pixels).resize((side, side), how), (x, top))
            self.text(x + side / 2, y + 2, tile.caption, size - 2, GREY, "ma")
            if not tile.label:
                continue
            a, b = tile.label
            self.pen.rectangle((x, y, x + side - 1, y + 5), COLOUR_B)
            if a:
                self.pen.rectangle((x, y, x + side * a / (a + b) - 1, y + 5), COLOUR_A)
            terms = [f"{weight:.2f} {name}" for weight, name in ((a, "A"), (b, "B")) if weight]
            label = " + ".join(terms).replace("1.00 ", "")
            self.text(x + side / 2, y + 9, label, size - 2, GREY, "ma")
        self.y = top + side + 2 * size + 10

    def save(self, name: str, colours: int) -> None:
        """Save with a small palette. A colour's weight is damped, so that rare ones survive."""
        image = self.image.crop((0, 0, self.image.width, self.y + MARGIN // 2))
        pixels = np.asarray(image).reshape(-1, 3)
        found, where, counts = np.unique(pixels, axis=0, return_inverse=True, return_counts=True)
        means = KMeans(colours - 1, random_state=0).fit(found, sample_weight=counts**0.7)
        # White keeps an entry of its own.
        indices = np.where(found.min(1) >= 252, colours - 1, means.labels_)[where.ravel()]
        indexed = Image.frombytes("P", image.size, indices.astype(np.uint8).tobytes())
        indexed.putpalette([*means.cluster_centers_.round().astype(int).ravel(), 255, 255, 255])
        indexed.save(FOLDER / f"{name}.png", optimize=True)


def page_for(columns: int, side: int) -> Page:
    return Page(2 * MARGIN + columns * (side + GAP) - GAP)


def overview() -> None:
    names = ("Mixup", "CutMix", "FMix", "PuzzleMix", "Attribute Mix")
    tiles = [*originals(photos()), *(mix(name, ON_PIXELS[name]) for name in names)]
    tiles.append(mix("MoEx", ON_FEATURES["MoEx"], side=720)._replace(title="MoEx (features)"))
    page = page_for(len(tiles), 180)
    page.row(tiles, 180, 21)
    page.save("overview", 255)


def methods() -> None:
    page = page_for(6, 140)
    groups = {
        "*Methods that change pixels": (originals(photos()), ON_PIXELS),
        "*Methods that change features": (
            originals(channel(stem(photos())), "Features of {}"),
            ON_FEATURES,
        ),
    }
    for heading, (clean, examples) in groups.items():
        page.y += 6
        page.line(heading, 16)
        page.y += 4
        tiles = [*clean, *(mix(name, example) for name, example in examples.items())]
        page.row(tiles[:6], 140, 15)
        top = page.y
        page.row(tiles[6:], 140, 15)
    note = """Each method acts on A, with B as its partner. Below each
picture is its label. SnapMix's weights need not sum to 1.

For comparison, every feature method acts here on the stem
of a pretrained ResNet-18. One of its 64 channels is shown.

Not shown: AutoMix and SAMix, whose mixers need training,
and methods that act only on residual blocks or on labels."""
    page.text(MARGIN + 3 * (140 + GAP) + 6, top + 24, note, 14, GREY)
    page.save("methods", 255)


def parts() -> None:
    names, k, slot = ("chelsea", "astronaut"), 6, 1
    images, masks = photos(names), mine(names, k)
    palette = torch.tensor([matplotlib.colors.to_rgb(colour) for colour in plots.COLOURS])
    tinted = images.mean(1, keepdim=True).lerp(palette[masks.long() - 1].movedim(-1, 1), 0.5)
    for image, mask in zip(tinted, masks, strict=True):
        image[:, torch.from_numpy(segmentation.find_boundaries(mask.numpy()))] = 1
    example = featmix.AttributeMix(k=k, erased=0), {"lam": [0.3] * 2, "slot": [slot] * 2}
    a, b = originals(images)
    tiles = [a, Tile("Parts of A", tinted[0]), b, Tile("Parts of B", tinted[1])]
    page = page_for(5, 200)
    page.row([*tiles, mix("Attribute Mix", example, names)], 200, 18)
    page.note(
        f"The parts are {k} clusters of DINOv2's patches in these two images, background "
        "included (mining.method=cluster). The mix shifts B's orange part onto A's, and blends "
        "the two.",
        16,
    )
    page.save("parts", 255)


def moments() -> None:
    images = photos(side=2 * SIDE)
    features = stem(images)
    mean, std = featmix.MoEx().moments_at_layer(resnet(), (images - MEAN) / STD)
    normalised = (features - mean) / std
    exchanged = featmix.exchange_moments(features, SWAP)

    page = page_for(6, 140)
    for n, (own, other) in enumerate((("A", "B"), ("B", "A"))):
        tiles = [
            Tile(f"Image {own}", images[n]),
            Tile("Features", heat(features[n, CHANNEL]), caption="h"),
            Tile("Mean", heat(mean[n, 0]), caption="μ"),
            Tile("Deviation", heat(std[n, 0]), caption="σ"),
            Tile("Normalised", heat(normalised[n, CHANNEL]), caption="ĥ = (h − μ) / σ"),
            Tile("*MoEx", heat(exchanged[n, CHANNEL]), caption=f"ĥ with {other}'s μ and σ"),
        ]
        page.row(tiles, 140, 15)
    page.note(
        "At each position, μ and σ are taken over the 64 channels of a pretrained ResNet-18's "
        "stem. The other maps show one of those channels. Each map has its own colour scale.",
        14,
    )
    page.save("moments", 192)


def table() -> None:
    with composing():
        shipped = Reproduction(find_table_file("small_data/cifar10", [CONF_DIR])).shipped_table()
    sheet, page = lay_out(shipped), Page(1400)
    page.line(f"*{sheet.title}", 23)
    (grid,) = sheet.grids
    lines = [grid.header, *(line for group in grid.groups for line in group.lines)]
    ends = np.cumsum([max(map(len, column)) + 6 for column in zip(*lines, strict=True)])
    right = page.image.width - MARGIN
    for n, line in enumerate([*lines, []]):
        if n in (0, 1, len(lines)):
            page.pen.line((MARGIN, page.y + 6, right, page.y + 6), INK, 1 if n == 1 else 2)
            page.y += 14
        for column, entry in enumerate(line):
            x, anchor = (right * ends[column] / ends[-1], "ra") if column else (MARGIN, "la")
            page.text(x, page.y, entry, 22, anchor=anchor)
        page.y += 33
    with matplotlib.rc_context(plots.STYLE):
        figures = {drawing.kind: drawing.figure for _, drawing in plots.drawings(shipped)}
        # These runs are tested only at the end, so only the training loss has a curve.
        curves, (loss, test) = figures["curves"], figures["curves"].axes
        test.remove()
        loss.set_subplotspec(curves.add_gridspec()[0])
        curves.legends.clear()
        names = [line[0] for line in lines[1:]]
        loss.legend(loss.lines, names, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1.2)
        for x, width, figure in ((MARGIN, 780, curves), (810, 574, figures["differences"])):
            figure.set(dpi=150, size_inches=(width / 150, 3))
            pixels, size = FigureCanvasAgg(figure).print_to_buffer()
            page.image.paste(Image.frombytes("RGBA", size, pixels), (x, page.y - 10))
    page.y += size[1] - 10
    page.save("table", 128)


FIGURES = {draw.__name__: draw for draw in (overview, methods, parts, moments, table)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FIGURES))
    chosen = parser.parse_args().names or list(FIGURES)
    if unknown := [name for name in chosen if name not in FIGURES]:
        parser.error(f"There is no figure {unknown[0]}. Choose from {', '.join(FIGURES)}.")
    # Several threads would sum in any order, and the files would differ from run to run.
    torch.set_num_threads(1)
    threadpool_limits(1)
    for name in chosen:
        FIGURES[name]()
        print(f"Wrote {FOLDER / name}.png")
